"""Fourier transforms of any length, on both back ends."""

import pytest
import torch
from support import sequences
from support.harness import Function, assert_matches, build, check
from torch import fft, randn

import cupola


@pytest.mark.parametrize("seed", range(10))
def test_seeded_transform(seed, device):
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    check(*sequences.transform(seed), device, dtype)


def test_long_and_prime_lengths(device):
    def function(x):
        return [fft.irfft(fft.rfft(x, n) * 2, n) for n in (37, 1021, 40_000)], fft.fft(x).imag

    check(function, [randn(3, 10_007)], device)


def test_more_than_three_axes(device):
    def function(x):
        return fft.fftn(x).imag, fft.irfftn(fft.rfftn(x).conj(), x.shape), fft.hfft2(x)

    check(function, [randn(2, 3, 1, 4, 5)], device)


@torch.no_grad()
def test_dynamic_lengths(device):
    model = Function(
        lambda x: (fft.irfft(fft.rfft(x) * 2, x.shape[1]), fft.fft2(x, norm="ortho").imag)
    )
    sizes = cupola.Input(min_shape=(2, 4), opt_shape=(3, 64), max_shape=(9, 5000), device=device)
    compiled = build(model, [sizes])
    for shape in [(2, 4), (3, 64), (9, 1021), (4, 5000), (3, 64)]:
        assert_matches(compiled, model, [randn(shape, device=device)])


@torch.no_grad()
def test_a_spectrogram_and_back_over_a_dynamic_length(device):
    def function(x, window):
        spectrum = torch.stft(x, 64, 16, window=window, return_complex=True)
        return spectrum[..., :-1].abs(), torch.istft(spectrum * 0.5, 64, 16, window=window)

    model, window = Function(function), torch.hann_window(64, device=device)
    sizes = cupola.Input(min_shape=(2, 100), opt_shape=(2, 400), max_shape=(2, 9000), device=device)
    compiled = build(model, [sizes, window])
    for length in (100, 400, 3001):
        assert_matches(compiled, model, [randn(2, length, device=device), window])


def test_windows_add_up_with_no_scatter(device):
    def function(x):
        forms = [(1, 5, 2), (-1, 2, 3), (0, 3, 1), (1, 4, 4)]
        return [torch.ops.aten.unfold_backward(x.unfold(*f).sin(), x.shape, *f) for f in forms]

    compiled = check(function, [randn(3, 14, 7)], device)
    assert not any("scatter" in kernel.ops for kernel in compiled.report.kernels)


@pytest.mark.parametrize("lengths", [(1024,), (37,), (74,), (6, 148), (5, 3, 37)], ids=str)
def test_a_transform_to_real_numbers_ignores_what_cannot_be_real(lengths, device):
    """Eager does so only on the CPU."""
    model = Function(lambda x: fft.irfftn(torch.view_as_complex(x), lengths))
    x = randn(3, *lengths[:-1], lengths[-1] // 2 + 1, 2)
    compiled = build(model, [x.to(device)])
    torch.testing.assert_close(compiled(x.to(device)).cpu(), model(x))


def test_a_transform_to_real_numbers_leaves_its_input(device):
    def function(x):
        return fft.irfft2(torch.view_as_complex(x), (37, 74))

    x = torch.view_as_real(fft.rfft2(randn(40, 37, 74, device=device))).contiguous()
    before = x.clone()
    check(function, [x], device)
    assert torch.equal(x, before)
