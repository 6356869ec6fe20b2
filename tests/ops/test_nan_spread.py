"""An infinity or a NaN reaches no result through a zero that eager does not multiply by."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, assert_matches, build, check
from torch import nn, randn
from torch.export import Dim

TRANSPOSED = {
    "no multiple": lambda: nn.ConvTranspose2d(8, 8, 3, 2),
    "doubling": lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1, 1),
    "odd channels": lambda: nn.ConvTranspose2d(11, 8, 3, 2),
    "a multiple": lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1),
    "gaps": lambda: nn.ConvTranspose2d(8, 8, (2, 1), 3, (1, 0), 2, bias=False),
    "dilated": lambda: nn.ConvTranspose2d(8, 8, 3, (2, 4), (3, 0), 1, 2, dilation=(3, 2)),
    "no stride": lambda: nn.ConvTranspose2d(8, 8, 3, 1, (0, 3), dilation=2),
    "1-d": lambda: nn.ConvTranspose1d(8, 8, 11, 5, 3),
    "3-d": lambda: nn.ConvTranspose3d(8, 8, 3, (2, 1, 2), 1),
}


def assert_same_spread(compiled, model, x):
    """Eager on a GPU has algorithms that spread further."""
    for poison in (math.nan, math.inf):
        poisoned = x.clone()
        poisoned[(0, 1, *[3] * (x.ndim - 2))] = poison
        expected = model.cpu().double()(poisoned.cpu().double())
        assert torch.equal(compiled(poisoned).isfinite().cpu(), expected.isfinite())


@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_convolution(name, device):
    model = TRANSPOSED[name]()
    x = randn(2, model.in_channels, *[6] * (model.weight.ndim - 2), device=device)
    assert_same_spread(check(model, [x], device, precision="fp32"), model, x)


def test_transposed_convolution_of_any_size(device):
    model, axes = TRANSPOSED["doubling"]().eval().to(device), {2: Dim("height", min=2, max=40)}
    compiled = build(
        model, [randn(1, 8, 6, 5, device=device)], dynamic_shapes=(axes,), precision="fp32"
    )
    for height in (2, 7, 40):
        assert_matches(compiled, model, [randn(1, 8, height, 5, device=device)], precision="fp32")


def test_transposed_convolution_runs_on_tensor_cores():
    model, x = nn.ConvTranspose2d(64, 64, 3, 2, 1, 1).eval().half(), randn(8, 64, 32, 32).half()
    kernels = build(model, [x], target="sm_90").report.kernels
    tactics = {kernel.tactic for kernel in kernels if "convolution" in kernel.ops}
    assert tactics and "generated" not in tactics


RESIZED = {
    "antialiased": lambda x: F.interpolate(x, (5, 7), mode="bilinear", antialias=True),
    "antialiased cubic": lambda x: F.interpolate(x, (7, 30), mode="bicubic", antialias=True),
    "same size": lambda x: F.interpolate(x, scale_factor=1.01, mode="bilinear"),
    "uneven pool": lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
}


@pytest.mark.parametrize("name", RESIZED)
def test_resizing(name, device):
    model, x = Function(RESIZED[name]), randn(1, 2, 17, 19, device=device)
    assert_same_spread(check(model, [x], device), model, x)


def test_terms_of_a_spectrum_that_are_real_stay_so(device):
    x = randn(3, 8, device=device)
    compiled = check(lambda x: torch.fft.rfft(x).imag, [x], device)
    x[1, 2] = math.inf
    assert not compiled(x)[:, [0, 4]].any()
