"""Ops that PyTorch's export would fix a dynamic size for."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, assert_matches, build
from support.scripting import script
from torch import nn

import cupola

SHAPES = [(1, 2, 4, 4), (3, 2, 7, 13), (2, 2, 20, 5)]


def compiled_for_any_size(model, device):
    low, usual, high = (1, 2, 4, 4), (2, 2, 8, 10), (3, 2, 20, 20)
    images = cupola.Input(min_shape=low, opt_shape=usual, max_shape=high, device=device)
    compiled = build(model, [images])
    assert not compiled.report.cases and not compiled.report.notices
    return compiled


def maxima(x, h, w):
    return (
        F.max_pool1d(x[:, 0], 3, 2, 1, ceil_mode=True),
        F.max_pool1d(x[0], w),
        F.max_pool2d(x, (h // 2, 3), 2, 1, ceil_mode=True),
        F.max_pool2d(x, (2, w // 2), dilation=(2, 1), return_indices=True),
        F.max_pool3d(x, (1, h, 2)),
        F.adaptive_max_pool2d(x, (h // 2, 3), return_indices=True),
    )


def means(x, h, w):
    window = (h // 2, 3), (2, w // 3), 1, True
    return (
        F.avg_pool2d(x, x.shape[2:]),
        F.avg_pool2d(x, (h, 1), divisor_override=3),
        *(F.avg_pool2d(x, *window, count_include_pad=each) for each in (False, True)),
        F.adaptive_avg_pool1d(x[0], w // 2),
        F.lp_pool2d(x, 2, (h, 2)),
    )


def windows(x, h, w):
    patches = F.unfold(x, (h // 2, 2), padding=(0, 2), stride=(h // 2, 1))
    return x.unfold(2, h // 2, 1), x.unfold(-1, 2, w // 2), patches, x[..., 1 :: w // 2]


def ramps(x, h, w):
    like = {"device": x.device, "dtype": x.dtype}
    return (
        *(torch.linspace(-1, end, w - 3, **like) for end in (1.5, h)),
        torch.linspace(0, 2 * w - 2, steps=w, dtype=torch.int64, device=x.device),
        torch.logspace(0, 1, h, 3, **like),
        torch.hann_window(w - 3, **like),
        torch.hamming_window(w, periodic=False, **like),
        torch.blackman_window(h, **like),
    )


def grids(x, h, w):
    plane, volume = x[:, :, 0, :3], x[:, 0, :3, :4]
    return (
        F.affine_grid(plane, x.shape, align_corners=False),
        F.affine_grid(plane, (x.shape[0], 1, h - 3, 5), align_corners=True),
        F.affine_grid(volume, (x.shape[0], 1, 2, h, w), align_corners=False),
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("function", [maxima, means, windows, ramps, grids])
def test_sizes_that_follow_the_input(function, device):
    model = Function(lambda x: function(x, *x.shape[2:]))
    compiled = compiled_for_any_size(model, device)
    for x in (torch.randn(shape, device=device) for shape in SHAPES):
        assert_matches(compiled, model, [x])
    if function is maxima:  # Ties, and NaN.
        x = x.round().masked_fill(x > 1.5, math.nan)
        assert_matches(compiled, model, [x], exact=True)


class GlobalPool(nn.Module):
    def forward(self, x):
        return F.max_pool1d(F.avg_pool2d(x, [x.size(2), 1]).squeeze(2), 2)


def test_the_same_in_torchscript(device):
    compiled = compiled_for_any_size(script(GlobalPool()), device)
    assert_matches(compiled, GlobalPool(), [torch.randn(SHAPES[1], device=device)])


def test_a_filter_of_any_length_with_same_padding():
    model = Function(lambda x, w: F.conv1d(x, w, padding="same", dilation=2))
    axes = ({2: torch.export.Dim.AUTO},) * 2
    inputs = [torch.randn(1, 2, 10), torch.randn(2, 2, 4)]
    assert_matches(build(model, inputs, dynamic_shapes=[axes], fallback=True), model, inputs)


def test_a_write_through_a_dynamic_window_is_refused():
    def function(x):
        x.unfold(3, x.shape[3] // 2, 2)[..., 0].zero_()
        return x

    with pytest.raises(cupola.UnsupportedError, match="unfold a clone"):
        compiled_for_any_size(Function(function), "cpu")
