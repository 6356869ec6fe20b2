"""`grid_sample`, as a `resample` whose taps follow from the grid."""

from cupola.base.formula import Extent
from cupola.lower.builder import Result
from cupola.lower.images import Taps, resample
from cupola.lower.registry import aten, lowers
from cupola.lower.resize import cubic_kernel, linear_kernel
from cupola.lower.tensor import Tensor, replaced

# ATen's codes.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@lowers(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(
    out: Result, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    batch, *pixels, _ = grid.shape
    count, axes = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}[mode], []
    for axis, size in enumerate(x.shape[2:], 1):
        # The grid names the last axis first.
        point = grid.widen().slice(-1, len(pixels) - axis, 1).reshape([batch, 1, *pixels])
        point = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
        if mode != _CUBIC:
            point = _padded(point, size, padding, align_corners)
        if mode == _NEAREST:
            tap, weights = point.unary("round"), x.builder.literal(1, point.dtype)
        else:
            offset = x.builder.iota(replaced(point.shape, 1, count), 1).to(point.dtype)
            tap = point.unary("floor") + (offset - (count // 2 - 1))
            kernel = linear_kernel if mode == _LINEAR else cubic_kernel
            weights = kernel((tap - point).unary("abs"))
        if mode == _CUBIC:
            tap = _padded(tap, size, padding, align_corners)
        # A NaN, or a point far away, has no integer.
        axes.append(Taps(((tap >= 0) & (tap < size)).where(tap, -1), weights))
    return resample(x.move_axis(1, -1), axes, pixels).move_axis(-1, 1)


def _padded(point: Tensor, size: Extent, padding: int, align_corners: bool) -> Tensor:
    """Moves a point that lies outside to where its value comes from."""
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        period = point.builder.literal(span * 2, point.dtype).max(1)
        phase = (point - low).unary("abs").rem(period)
        point = phase.min(period - phase) + low
    return point if padding == _ZEROS else (point > 0).where(point.min(size - 1), 0)
