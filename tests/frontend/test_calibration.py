"""`calibration=`: the forms that its calls may take, and those that are refused."""

import itertools
import math
from collections import UserDict

import pytest
import torch
from support.harness import Parts
from support.quantizable import batches, error_of, layers_of, mlp, quantized, resnet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cupola


def test_a_loader_with_labels_and_other_batches_is_as_good_as_a_list():
    model, x, rows = mlp().half(), torch.randn(32, 64).half(), torch.randn(128, 64)
    expected = quantized(model, x, "int8", rows.half().split(32))(x)
    labelled = TensorDataset(rows, torch.zeros(128, dtype=torch.int64))
    state = torch.get_rng_state()
    for calibration in (DataLoader(labelled, 64), rows.numpy(), iter(rows.split(96))):
        assert torch.equal(quantized(model, x, "int8", calibration)(x), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_short_batches_are_joined_and_none_is_lost():
    model, x, calls = mlp(depth=1), torch.randn(32, 64), batches(5, 64, count=12)
    calls[10] *= 10
    compiled = quantized(model, x, "fp8", calls)
    assert compiled.report.quantization.measured_on == "1 held-out call"
    assert layers_of(compiled)["0"].reason == "a fixed scale"
    assert error_of(compiled, model, calls[10].repeat(7, 1)[:32]) < 0.06


def test_held_out_calls_do_not_set_the_scales():
    model, calls = mlp(depth=1), batches(32, 64)
    calls[3] *= 10
    assert quantized(model, calls[0], "int8", calls).report.quantization.error > 0.5
    found = quantized(model, calls[0], "int8", calls[3:]).report.quantization
    assert found.error < 0.05 and "calibrated on" in found.measured_on


def test_keywords_constants_and_masks():
    model = Parts(lambda m, x, mask, gain: m.mlp((x + mask).softmax(1)) * gain, mlp=mlp())
    x, mask = torch.randn(32, 64), torch.zeros(64).index_fill(0, torch.tensor([1]), -math.inf)
    calls = [UserDict(x=each, mask=mask, labels=torch.ones(9)) for each in batches(40, 64)]
    kwargs = {"x": x, "mask": mask, "gain": 2}
    compiled = quantized(model, (), "int8", calls, kwargs=kwargs)
    assert torch.allclose(compiled(**kwargs), model(**kwargs), atol=0.02)
    assert "held-out" in compiled.report.quantization.measured_on


def test_an_endless_stream_that_uses_one_buffer(monkeypatch):
    monkeypatch.setattr("cupola.quantize.calls._MOST_CALLS", 4)
    model, calls, buffer = mlp(), batches(32, 64), torch.empty(32, 64)
    stream = map(buffer.copy_, itertools.cycle(calls))
    first, second = (quantized(model, calls[0], "int8", x)(calls[0]) for x in (stream, calls))
    assert torch.equal(first, second)


def with_value(value):
    return torch.randn(32, 64).index_fill(0, torch.tensor([7]), value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (with_value(math.nan), "it has a NaN"),
        (with_value(math.inf), "it has an infinity"),
        (with_value(-math.inf), "it has an infinity"),
        (with_value(1e6), "'input' overflows torch.float16"),
        (torch.ones(0, 64), "it is empty"),
        (torch.ones(32, 65), r"'input' has shape \[32, 65\], and the example \[32, 64\]"),
        (torch.ones(64), r"'input' has shape \[64\]"),
        (torch.ones(32, 64, dtype=torch.uint8), "'input' is torch.uint8"),
        ({"image": torch.ones(32, 64)}, "got an unexpected argument 'image'"),
        ((torch.ones(32, 64),) * 3, "got 3 positional arguments"),
        ("cat.jpg", "it has no tensor"),
    ],
)
def test_a_bad_call_is_refused_by_its_number(call, message):
    x = torch.randn(32, 64).half()
    with pytest.raises(cupola.InputError, match=f"calibration call 2: {message}"):
        quantized(mlp(depth=1).half(), x, "int8", [x, x, call, x])


@pytest.mark.parametrize(
    ("calibration", "message"),
    [([], "has no calls"), ("photos/", "iterable of calls"), (len, "iterable of calls")],
)
def test_what_is_no_calls_is_refused(calibration, message):
    with pytest.raises(cupola.InputError, match=message):
        quantized(mlp(), torch.randn(32, 64), "int8", calibration)


def test_a_call_that_the_model_fails_on_is_named():
    model, ids = nn.Sequential(nn.Embedding(10, 64), mlp()), torch.zeros(4, 8, dtype=torch.int64)
    with pytest.raises(cupola.InputError, match="calibration call 1: the model fails on it"):
        quantized(model, ids, "int8", [ids, ids + 10, ids, ids])


def test_convolutions_are_not_calibrated_on_the_examples():
    x = torch.randn(1, 3, 8, 8)
    with pytest.raises(cupola.InputError, match="needs calibration.*'int8-weights'"):
        quantized(resnet(), x, "int8")
    model = nn.Sequential(nn.Conv1d(32, 32, 1), mlp())
    with pytest.warns(UserWarning, match="Without calibration, 1 convolution stayed in floats"):
        compiled = quantized(model, torch.randn(1, 32, 64), "int8")
    assert [layer.weights for layer in layers_of(compiled).values()] == [None, "int8", "int8"]


def test_an_input_that_calibration_never_excites_gets_no_fixed_scale():
    model, x = mlp(depth=1), torch.randn(32, 64)
    compiled = quantized(model, x, "int8", [torch.zeros(32, 64)])
    assert layers_of(compiled)["0"].reason == "a scale for each row"
    assert error_of(compiled, model, x) < 0.02
