"""The kernels on images: stencils, sampling and separable resizing.

Without a GPU they are chosen and compiled. On one, every candidate that the tuner tries must be
right, not only the winner.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support import images
from support.harness import Function, Parts, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

DTYPES = [torch.float16, torch.float32, torch.bfloat16, torch.float16, torch.float64]
SEEDS = {
    images.convolution: 12,
    images.pool: 6,
    images.maxima: 4,
    images.adaptive: 4,
    images.resize: 4,
    images.antialias: 4,
    images.sample: 6,
}
CASES = [(family, seed) for family, count in SEEDS.items() for seed in range(count)]


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_every_candidate_is_right(family, seed, device, tried):
    dtype = DTYPES[seed % len(DTYPES)] if device == "cuda" else torch.float32
    check(*images.case(family, seed), device, dtype, precision="fp32", optimization_level=1)
    if device == "cuda":
        assert_all_right(tried())


def depthwise(rank, channels, taps, **options):
    options = {"padding": taps // 2, "groups": channels} | options
    return getattr(nn, f"Conv{rank}d")(channels, channels, taps, **options)


def causal(layer):
    """As in Mamba, on tokens."""
    return Parts(lambda m, x: F.silu(m.layer(x.mT)[..., : x.shape[1]]).mT, layer=layer)


def warp(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


def shrink(x):
    return F.interpolate(x, (8, 12), mode="bilinear", antialias=True)


ALONE = {
    "long filter": ("stencil", lambda: depthwise(1, 64, 31), [(4, 64, 500)]),
    "large filter": ("stencil", lambda: images.Laid(depthwise(2, 32, 31), 1, 1), [(8, 56, 56, 32)]),
    "odd channels": ("stencil", lambda: depthwise(2, 58, 3), [(8, 58, 56, 56)]),
    "narrow groups": ("stencil", lambda: depthwise(2, 64, 3, groups=16), [(8, 64, 56, 56)]),
    "volume": ("stencil", lambda: images.Laid(depthwise(3, 24, 3), 1, 1), [(2, 8, 28, 28, 24)]),
    "causal": ("stencil", lambda: causal(depthwise(1, 256, 4, padding=3)), [(4, 500, 256)]),
    "pool": ("stencil", lambda: nn.MaxPool2d(13, 1, 6), [(4, 64, 40, 40)]),
    "indices": ("stencil", lambda: nn.MaxPool2d(3, 2, return_indices=True), [(8, 64, 80, 80)]),
    "antialias": ("separable", lambda: Function(shrink), [(8, 3, 200, 300)]),
    "warp": ("sample", lambda: Function(warp), [(2, 3, 300, 300), (2, 200, 200, 2)]),
}


@pytest.mark.parametrize(
    ("name", "target"), [(name, "sm_90") for name in ALONE] + [("pool", "sm_75")]
)
def test_a_layer_is_one_kernel_in_the_layout_that_it_is_given(name, target):
    tactic, layer, shapes = ALONE[name]
    inputs = [torch.empty(shape, dtype=torch.half) for shape in shapes]
    compiled = build(layer().eval().half(), inputs, target=target)
    assert [kernel.tactic for kernel in compiled.report.kernels] == [tactic]


def test_unpooling_what_a_pool_found_scatters_nothing():
    model = Function(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
    kernels = build(model, [torch.empty(8, 32, 128, 128)], target="sm_90").report.kernels
    assert [kernel.tactic for kernel in kernels] == ["stencil", "generated"]


def test_work_before_and_after_a_stencil_joins_it(device, tried):
    def both(m, x, skip):
        y = m.reflected(x.tanh()) + skip
        return y, y > 0.25, m.causal(x.flatten(2).mT)

    reflected = depthwise(2, 6, 5, padding_mode="reflect")
    model = Parts(both, reflected=reflected, causal=causal(depthwise(1, 6, 4, padding=3)))
    inputs = [randn(2, 6, 9, 16), randn(2, 6, 9, 16)]
    check(model, inputs, device, precision="fp32", optimization_level=1)
    if device == "cuda":
        assert_all_right(tried())


def test_a_filter_may_be_an_input(device):
    def correlate(x, filters):
        return F.conv2d(x, filters, groups=12)

    check(correlate, [randn(1, 12, 31, 31), randn(12, 1, 7, 7)], device, precision="fp32")


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_of_any_size(channels_last, device):
    def layers(m, x):
        height = x.shape[2]
        return (
            m.filter(x),
            F.max_pool2d(x, 5, 1, 2),
            *F.max_pool2d(x, 2, return_indices=True),
            F.adaptive_avg_pool2d(x, (3, 5)),
            F.interpolate(x, (2 * height, 20), mode="bicubic"),
            shrink(x),
            warp(x, x[:, :2].movedim(1, -1).tanh()),
        )

    def shape(batch, *pixels):
        return (batch, *pixels, 8) if channels_last else (batch, 8, *pixels)

    model = images.Laid(Parts(layers, filter=depthwise(2, 8, 5, stride=2)), channels_last, False)
    spec = cupola.Input(
        min_shape=shape(1, 4, 4),
        opt_shape=shape(2, 56, 56),
        max_shape=shape(3, 70, 70),
        device=device,
    )
    compiled = build(model.eval().to(device), [spec], precision="fp32")
    for sizes in [(1, 4, 70), (3, 61, 5), (2, 8, 12)]:
        assert_matches(compiled, model, [randn(shape(*sizes), device=device)], precision="fp32")


def test_a_batch_with_no_bound_takes_positions_of_64_bits(device):
    def layers(m, x):
        found = F.max_pool2d(x, 7, 1, 3, return_indices=True)
        return m.filter(x), *found, shrink(x), warp(x, x[:, :2].movedim(1, -1).tanh())

    model, x = Parts(layers, filter=depthwise(2, 3, 7)).to(device), randn(3, 3, 40, 48).to(device)
    options = {"dynamic_shapes": {"args": ({0: torch.export.Dim("batch")},)}, "precision": "fp32"}
    compiled = build(model, [x], optimization_level=1, **options)
    assert_matches(compiled, model, [x[:2]], precision="fp32")


def test_a_nan_or_an_infinity_reaches_only_the_windows_that_hold_it(device):
    def layers(m, x):
        return m.filter(x), F.max_pool2d(x, 9, 1, 4), F.avg_pool2d(x, 9, 2, 4), shrink(x)

    model, x = Parts(layers, filter=depthwise(2, 4, 11, dilation=2)), randn(2, 4, 48, 48)
    x[0, 0, 0, 0], x[0, 1, 20, 31], x[1, 3, 47, 40] = math.nan, math.inf, -math.inf
    results = build(model.to(device), place([x], device))(x.to(device))
    for ours, expected in zip(results, model.cpu().double()(x.double()), strict=True):
        assert torch.equal(ours.isfinite().cpu(), expected.isfinite())


@pytest.mark.parametrize("window", [(2, 2, 1), (5, 1, 2), (4, 2, 0)])
def test_an_index_is_that_of_the_last_nan_or_the_first_maximum(window, device, tried):
    x = randn(2, 3, 11, 24).round()
    x = x.masked_fill(x > 1, math.nan).masked_fill(x < 1, -math.inf)
    layer = nn.MaxPool2d(*window, return_indices=True)
    check(layer, [x], device, exact=True, optimization_level=1)
    if device == "cuda":
        assert_all_right(tried())


def test_points_far_outside_sample_zeros(device):
    grid = torch.tensor([0.3, 1e9, -1e30, math.inf, -1.04]).repeat(1, 3, 2, 1).mT
    x = randn(1, 5, 6, 7)
    result = build(Function(warp), place([x, grid], device))(*place([x, grid], device))
    expected = warp(x, grid.clamp(-9, 9))
    torch.testing.assert_close(result.cpu(), expected)
