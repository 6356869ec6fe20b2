"""Fourier transforms."""

import math
from collections.abc import Sequence

import torch

from cupola.base.formula import Extent, same
from cupola.lower.builder import Result
from cupola.lower.complex_numbers import Complex, part_of
from cupola.lower.registry import aten, lowers, lowers_complex
from cupola.lower.tensor import Operand, Shape, Tensor, concat, product, replaced

# That one `fourier` takes.
_MOST_AXES = 3


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(
    out: Result, x: Tensor, axes: Sequence[int], normalization: int, onesided: bool
) -> Complex:
    y = _transform(part_of(out).cast(x), axes[-_MOST_AXES:], "from_real")
    y = _transform(y, axes[:-_MOST_AXES], "forward")
    half = _normalized(y, axes, normalization, x.shape)
    *others, last = axes
    missing = x.shape[last] - half.shape[last]
    if onesided or same(missing, 0):
        return half

    def mirrored(part: Tensor) -> Tensor:
        """The terms at the negatives of the missing frequencies."""
        for axis in others:
            if not same(rest := part.shape[axis] - 1, 0):
                part = concat([part.slice(axis, 0, 1), part.slice(axis, rest, rest, -1)], axis)
        return part.slice(last, missing, missing, -1)

    real = concat([half.real, mirrored(half.real)], last)
    return Complex(real, concat([half.imag, -mirrored(half.imag)], last))


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(
    out: Result, x: Complex, axes: Sequence[int], normalization: int, forward: bool
) -> Complex:
    y = _transform(x.pairs(), axes, "forward" if forward else "inverse")
    return _normalized(y, axes, normalization, x.shape)


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(
    out: Result, x: Complex, axes: Sequence[int], normalization: int, length: Extent
) -> Tensor:
    shape = replaced(x.shape, axes[-1], length)
    y = x.pairs().pad(axes[-1], 0, length // 2 + 1)
    y = _transform(y, axes[:-_MOST_AXES], "inverse")
    y = _transform(y, axes[-_MOST_AXES:], "to_real", shape)
    return y * _scale(y, axes, normalization, shape) if normalization else y


@lowers(aten.hann_window.default, aten.hann_window.periodic)
def hann_window(out: Result, length: Extent, periodic: bool = True, **_: object) -> Tensor:
    position = out.builder.iota(out.shape).to(torch.float64)
    sine = (position * math.pi / (length if periodic else length - 1)).unary("sin")
    return out.cast(out.builder.literal(length, torch.int64).eq(1).where(1, sine * sine))


def _transform(x: Tensor, axes: Sequence[int], transform: str, shape: Shape = ()) -> Tensor:
    """A complex tensor has its two parts along a last axis. A real result has `shape`."""
    for first in range(0, len(axes), _MOST_AXES):
        own = list(axes[first : first + _MOST_AXES])
        # In the order that they lie in, but for a real axis, which must come last.
        own = sorted(own) if "real" not in transform else [*sorted(own[:-1]), own[-1]]
        x = x.unary("fourier", shape=shape, axes=own, transform=transform)
    return x


def _normalized(y: Tensor, axes: Sequence[int], normalization: int, shape: Shape) -> Complex:
    spectrum = Complex.of_pairs(y)
    return spectrum.scaled(_scale(y, axes, normalization, shape)) if normalization else spectrum


def _scale(y: Tensor, axes: Sequence[int], normalization: int, shape: Shape) -> Operand:
    """The number of points to the power of -1/2 or -1."""
    points = product(shape[axis] for axis in axes)
    if isinstance(points, int):
        return math.pow(points, -normalization / 2)
    count = y.builder.literal(points, y.dtype)
    return count.unary("rsqrt") if normalization == 1 else 1 / count
