"""Recurrent layers as loops, on both back ends."""

import math

import pytest
import torch
from support import sequences
from support.harness import Parts, assert_matches, build, check, switched
from torch import nn, randn

import cupola


@pytest.mark.parametrize("seed", range(8))
def test_seeded_layer(seed, device):
    dtype = sequences.DTYPES[seed % 5] if device == "cuda" or seed > 4 else torch.float32
    layer, inputs = sequences.recurrent(seed, widths=(19, 24, 48))
    check(layer, inputs, device, dtype, **({"precision": "fp32"} if dtype == torch.float32 else {}))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_step_or_two(steps, device):
    layer = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)
    check(layer, [randn(steps, 4, 3)], device, precision="fp32")


@torch.no_grad()
def test_any_dynamic_length_takes_the_same_kernels(device):
    model = nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3).eval().to(device)
    sizes = cupola.Input(min_shape=(1, 1, 4), opt_shape=(30, 2, 4), max_shape=(100_000, 9, 4))
    compiled = build(model, [sizes], precision="fp32")
    assert len(compiled.report.kernels) < 30
    for shape in [(1, 1, 4), (30, 2, 4), (700, 9, 4)]:
        assert_matches(compiled, model, [randn(shape, device=device)], precision="fp32")


def test_no_steps_are_refused_as_in_eager():
    sizes = cupola.Input(min_shape=(0, 2, 4), opt_shape=(5, 2, 4), max_shape=(50, 2, 4))
    with pytest.warns(UserWarning, match="at least one step"):
        compiled = build(nn.GRU(4, 5).eval(), [sizes])
    with pytest.raises(cupola.InputError, match="from 1 to 50"):
        compiled(randn(0, 2, 4))


@torch.no_grad()
def test_a_length_that_depends_on_data(device):
    def forward(m, x):
        return m.rnn(x[x[:, 0, 0] > 0])

    x = randn(6, 2, 3)
    x[2, 0, 0] = 1
    check(Parts(forward, rnn=nn.LSTM(3, 4, bidirectional=True)), [x], device, precision="fp32")


@pytest.mark.parametrize("cell", range(4))
def test_a_nan_stays_in_its_row_and_spreads_forwards(cell, device):
    x = randn(5, 3, 4)
    x[2, 1, 0] = math.nan
    model = sequences.CELLS[cell](4, 5).eval()
    with torch.no_grad():
        expected = model(x)[0]
        compiled = build(model.to(device), [x.to(device)], precision="fp32")
        torch.testing.assert_close(compiled(x.to(device))[0].cpu(), expected, equal_nan=True)


def test_a_narrow_precision_reaches_the_loop(device):
    compiled = check(nn.GRU(8, 16), [randn(5, 3, 8)], device, precision="fp16")
    assert {x.arithmetic for x in compiled.report.kernels if x.arithmetic} == {"f16"}


@pytest.mark.parametrize("setting", ["tf32", "ieee"])
def test_tf32_follows_pytorchs_switch_for_recurrent_layers(setting):
    with switched(torch.backends.cudnn.rnn, "fp32_precision", setting):
        compiled = build(nn.GRU(32, 256).eval(), [randn(5, 64, 32)], target="sm_80")
    found = {x.arithmetic for x in compiled.report.kernels if x.arithmetic}
    assert found == {"tf32" if setting == "tf32" else "f32"}
