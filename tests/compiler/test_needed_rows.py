"""Rows are computed only if they are read, and in the order in which they are."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import Parts, assert_matches, build, check, place
from torch import nn, randn

import cupola


def block(ending):
    def forward(m, x):
        x = x + m.mix(x.cumsum(1))
        x = x + m.down(F.gelu(m.up(m.norm(x))))
        return ending(m.norm(x))

    layers = {"mix": nn.Linear(16, 16), "up": nn.Linear(16, 24), "down": nn.Linear(24, 16)}
    return Parts(forward, norm=nn.LayerNorm(16), **layers)


ENDINGS = {
    "first": (lambda x: x[:, 0], 1),
    "last": (lambda x: x[:, -3:], 3),
    "transposed": (lambda x: x.transpose(0, 1)[4:6], 2),
    "one sample": (lambda x: x[1], 6),
    "most": (lambda x: x[:, 1:], 12),
    "every other": (lambda x: x[:, :6:2], 12),
    "two ranges": (lambda x: x[:, 0] + x[:, 5], 12),
    "and the whole": (lambda x: (x[:, 0], x), 12),
    "after a mean": (lambda x: (x - x.mean(1, True))[:, 0], 12),
    "of merged axes": (lambda x: x.flatten(0, 1)[10:14], 12),
    "columns": (lambda x: x[..., :4], 12),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_rows_that_are_kept_are_multiplied(ending, device):
    function, rows = ENDINGS[ending]
    compiled = check(block(function), [randn(2, 12, 16)], device)
    flops = sum(kernel.flops for kernel in compiled.report.kernels)
    assert flops == 2 * (2 * rows) * 16 * (16 + 24 + 24)


def test_the_last_row_of_any_length(device):
    model = block(lambda x: x[:, -1]).to(device)
    spec = cupola.Input(min_shape=(2, 1, 16), opt_shape=(2, 12, 16), max_shape=(2, 40, 16))
    compiled = build(model, [spec])
    assert sum(kernel.flops for kernel in compiled.report.kernels) == 2 * 2 * 16 * 64
    for length in (1, 2, 33):
        assert_matches(compiled, model, [randn(2, length, 16, device=device)])


def windowed(norm, side):
    """As in Segment Anything and Swin: windows of 4 by 4, and a residual in the image's order."""

    def forward(m, x):
        more = -side % 4
        count = (side + more) // 4
        padded = F.pad(m.before(x), (0, 0, 0, more, 0, more))
        windows = padded.view(2, count, 4, count, 4, 32).transpose(2, 3).reshape(-1, 16, 32)
        y = m.layer(windows).cumsum(1).view(2, count, count, 4, 4, 32).transpose(2, 3)
        x = x + y.reshape(2, side + more, side + more, 32)[:, :side, :side]
        return x, m.after(x)

    model = Parts(forward, before=norm(32), layer=nn.Linear(32, 32), after=norm(32))
    for vector in model.before.parameters():
        nn.init.normal_(vector)
    return model, [randn(2, side, side, 32)]


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("side", [7, 8])
def test_a_norm_stores_its_rows_in_windows(norm, side, device):
    check(*windowed(norm, side), device, torch.float16)


def test_windows_cost_no_kernel():
    model, inputs = windowed(nn.LayerNorm, 62)
    compiled = build(model.half(), place(inputs, "cpu", torch.float16), target="sm_90")
    norm, layer, _, last = compiled.report.kernels
    assert {"reduce", "where"} <= set(norm.ops)
    assert layer.ops == ("matmul", "add")
    assert last.ops[0] == "add"
    assert "reduce" in last.ops
