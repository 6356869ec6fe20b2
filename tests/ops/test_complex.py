"""Complex numbers and Fourier transforms."""

import pytest
import torch
from support.harness import Function, assert_matches, build, check
from torch import fft, nn
from torch.export import Dim

pytestmark = pytest.mark.filterwarnings("ignore:These operations run in PyTorch")


def test_transforms(device):
    def function(x, w):
        z = torch.complex(x, x.flip(0))
        window = torch.hann_window(16, dtype=x.dtype, device=x.device)
        return (
            fft.irfft(fft.rfft(x) * torch.view_as_complex(w)),
            fft.fft2(x).real,
            torch.stft(x.flatten(), 16, window=window, return_complex=True).abs(),
            fft.ifft(z, dim=0, norm="ortho").conj().imag,
            fft.irfft2(fft.rfft2(x, norm="forward"), s=(3, 13)),
            fft.rfft(x[0], n=1024).abs(),
        )

    check(function, [torch.randn(5, 12), torch.randn(7, 2)], device)


def test_arithmetic(device):
    def function(x, y):
        z = torch.polar(x.abs(), y)
        first, second = torch.add(2j - z * x, z.conj(), alpha=0.5).chunk(2, 1)
        joined = torch.cat([first / 3, x, -second[:, 1:]], 1).t()
        return torch.view_as_real(joined), (z * 1e30).abs() / 1e30

    check(function, [torch.randn(3, 4), torch.randn(4)], device)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_transform_ignores_precision(precision, device):
    model, x = Function(lambda x: fft.rfft(x).abs()), torch.randn(32, 64, device=device)
    assert_matches(build(model, [x], precision=precision), model, [x])


def test_rotary_embedding_with_a_complex_buffer(device):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2)

    model, other = Rotary().to(device), Rotary().to(device)
    x = torch.randn(2, 8, 8, device=device)
    compiled = build(model, [x[:, :5]], dynamic_shapes=({1: Dim("length", max=8)},))
    torch.testing.assert_close(compiled(x), model(x))
    compiled.refit(other.state_dict())
    torch.testing.assert_close(compiled(x), other(x))


def test_no_complex_value_crosses_an_engines_edge(device):
    """One is returned, one meets an op with no lowering, and one would span two engines."""

    def function(x):
        early = fft.fft(x)
        spanning = (early * torch.special.i0e(early.real)).abs()
        return fft.rfft(x.sin()), fft.rfft(x.cos()).sin().real, spanning, fft.irfft(x)

    x = torch.randn(3, 6, device=device)
    compiled = build(Function(function), [x], fallback=True)
    torch.testing.assert_close(compiled(x), function(x))
    left = [each.op for each in compiled.report.fallbacks]
    assert left.count("aten._fft_r2c") == 3
    assert "aten._fft_c2r" not in left
