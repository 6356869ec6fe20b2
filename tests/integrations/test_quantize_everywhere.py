"""`quantize=` through each of the other ways to compile a model."""

import json
import pickle

import numpy
import pytest
import torch
from support.harness import Parts, relative_error
from support.language_models import prompts, tiny
from support.quantizable import batches, error_of, layers_of, mlp, quantized, resnet
from support.quantized import SIGNED, Layer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cupola
from cupola import torch_tensorrt
from cupola.backend import backend
from cupola.cli import main

QUICK = {"optimization_level": 0}


def convolution():
    return nn.Conv2d(16, 16, 3, padding=1).eval().requires_grad_(False)


def two_convolutions(between):
    """The second one's input is far larger, so that it needs scales of its own."""
    return Parts(
        lambda m, x: m.second(between(m.first(x) * 50)), first=convolution(), second=convolution()
    )


def graph_break(x):
    torch._dynamo.graph_break()
    return x


def test_torch_compile_calibrates_each_graph_on_its_own_inputs(device):
    torch.compiler.reset()
    model, x = two_convolutions(graph_break).to(device), torch.randn(2, 16, 8, 8, device=device)
    options = {"quantize": "int8", "calibration": iter(batches(4, 16, 8, 8)), "fallback": False}
    fast = torch.compile(model, backend=backend, options=options | QUICK)
    assert 5e-3 < error_of(fast, model, x) < 0.05
    model.second.weight.mul_(-3)
    assert 5e-3 < error_of(fast, model, x) < 0.05


def test_torch_compile_cannot_calibrate_a_function():
    torch.compiler.reset()
    options = {"quantize": "int8", "calibration": [torch.ones(2)]}
    with pytest.raises(Exception, match="compile the module, not a function"):
        torch.compile(torch.sin, backend=backend, options=options)(torch.ones(2))


def test_a_model_whose_python_is_kept():
    model = two_convolutions(lambda x: x if x.abs().sum().item() > 0 else -x)
    x, calls = torch.randn(2, 16, 8, 8), batches(2, 16, 8, 8)
    with pytest.warns(UserWarning, match="its Python is kept"):
        compiled = quantized(model, x, "int8", calls, fallback=True)
    assert {name: x.activations for name, x in layers_of(compiled).items()} == {
        "first": "int8",
        "second": "int8",
    }
    assert 5e-3 < error_of(compiled, model, x) < 0.05


@pytest.mark.usefixtures("drop_in")
def test_the_drop_in_takes_a_calibrator(asked):
    from torch_tensorrt.ts.ptq import CalibrationAlgo, DataLoaderCalibrator

    model, x = resnet(), torch.randn(2, 3, 8, 8)
    loader = DataLoader(TensorDataset(torch.randn(21, 3, 8, 8), torch.zeros(21)), 4)
    calibrator = DataLoaderCalibrator(loader, algo_type=CalibrationAlgo.ENTROPY_CALIBRATION_2)
    settings = {"inputs": [x], "enabled_precisions": {torch.float, torch.int8}}
    compiled = torch_tensorrt.compile(model, **settings, calibrator=calibrator)
    assert layers_of(compiled)["first.0"].activations == "uint8"
    assert 1e-3 < error_of(pickle.loads(pickle.dumps(compiled)), model, x) < 0.1
    with pytest.raises(cupola.InputError, match="needs calibration"):
        torch_tensorrt.compile(model, **settings)
    with pytest.raises(cupola.InputError, match="no use without torch.int8"):
        torch_tensorrt.compile(model, inputs=[x], calibrator=calibrator)


@pytest.mark.usefixtures("drop_in", "asked")
def test_the_drop_in_quantises_only_a_model_that_came_in_floats():
    x, fp8 = torch.randn(32, 64), {torch.float8_e4m3fn}
    compiled = torch_tensorrt.compile(mlp(), inputs=[x], enabled_precisions=fp8)
    assert layers_of(compiled)["0"].weights == "fp8"
    model = Parts(lambda m, x: m.layer(SIGNED(m.mlp(x))), mlp=mlp(), layer=Layer(4, 64))
    compiled = torch_tensorrt.compile(model, inputs=[x], enabled_precisions={torch.int8})
    assert compiled.report.quantization is None


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, x = convolution(), torch.randn(2, 16, 8, 8)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    numpy.save("real inputs.npy", numpy.random.default_rng(0).normal(size=(17, 16, 8, 8)))
    command = ["compile", "model.pt2", "--target", "cpu", "--no-verify", "--json"]
    assert main([*command, "--int8", "--calibration", "real inputs.npy", "--max-error=none"]) == 0
    found = json.loads(capsys.readouterr().out)["report"]["quantization"]
    assert (found["mode"], found["max_error"]) == ("int8", None)
    assert 1e-3 < error_of(cupola.load("model.cupola"), model, x) < 0.05
    assert main([*command, "--quantize", "int8"]) == 2
    assert main([*command, "--calibration", "real inputs.npy"]) == 2


@pytest.mark.parametrize(
    ("name", "mode", "device"),
    [
        ("llama", "int8", "cpu"),
        ("mixtral", "int8-weights", "cpu"),
        ("t5", "int8-weights", "cpu"),
        pytest.param("llama", "int8", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_generation_holds_its_narrow_weights_once(name, mode, device):
    model = tiny(name).to(device)
    calls = [prompts(model, 20 + length, 9) for length in range(4)]
    limits = cupola.Generation(max_batch=2, max_length=64)
    fast = quantized(model, limits, mode, calls if name == "llama" else None)
    found = fast.report.quantization
    assert found.measured_on == ("1 held-out call" if name == "llama" else "made-up inputs")
    assert any(layer.activations for layer in found.layers) == (mode == "int8")
    assert fast.report.memory.weights < 0.7 * sum(x.nbytes for x in model.parameters())
    request = prompts(model, 12, 5) | {"max_new_tokens": 2, "do_sample": False}
    request |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**request) for each in (fast, model))
    assert 1e-3 < relative_error(ours.logits[0], theirs.logits[0]) < 0.25
