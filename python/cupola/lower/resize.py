"""Interpolation to another size."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cupola._core import Size
from cupola.base.formula import Extent, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.images import Layout, Taps, resample
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Operand, Tensor


def linear_kernel(distance: Tensor) -> Tensor:
    return (1 - distance).max(0)


def cubic_kernel(distance: Tensor, a: float = -0.75) -> Tensor:
    near, far = distance, distance.min(2)
    return (distance < 1).where(
        (near * (a + 2) - (a + 3)) * near * near + 1,
        ((far * a - 5 * a) * far + 8 * a) * far - 4 * a,
    )


@dataclass(frozen=True)
class _Filter:
    kernel: Callable[[Tensor], Tensor]
    radius: int


@dataclass(frozen=True)
class _Axis:
    """One axis of a tensor that has its channels last, on its way to the size in `out`."""

    out: Result
    x: Tensor
    index: int
    factor: float | None
    align_corners: bool
    keeps_shape: Tensor  # Whether every axis keeps its size: eager on a GPU then blends nothing.

    @property
    def old(self) -> Extent:
        return self.x.shape[self.index]

    @property
    def new(self) -> Extent:
        return self.out.shape[self.index + 1]

    @property
    def on_cpu(self) -> bool:
        return self.out.device.type == "cpu"

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    def is_exactly(self, times: int) -> bool:
        return self.factor in (None, times) and same(self.new, self.old * times)

    def happens_to_be(self, times: int) -> Tensor:
        """By the sizes alone. Some of eager's kernels then overlook the factor."""
        return self.x.builder.literal(self.old * times, torch.int64).eq(self.new)

    def ratio(self, dtype: torch.dtype) -> Tensor:
        """Old samples to a new one, rounded as eager rounds it."""
        number = self.x.builder.literal
        if self.align_corners:
            steps = number(self.new - 1, dtype)
            return (steps > 0).where(number(self.old - 1, dtype) / steps, 0)
        return number(1 / self.factor, dtype) if self.factor else number(self.old, dtype) / self.new

    def positions(self, dtype: torch.dtype) -> Tensor:
        """The coordinates of the new samples, shaped to broadcast against the result."""
        return self.x.builder.iota([self.new, *[1] * (self.x.rank - self.index - 1)]).to(dtype)

    def read(self, position: Tensor) -> Tensor:
        inside = position.to(torch.int64).clamp(0, self.old - 1)
        return self.x.take(self.index, inside.reshape([self.new]))

    def copying(self) -> Taps:
        """For an axis that keeps its size, or has only one sample to repeat."""
        positions = self.x.builder.iota([1, self.new], 1).min(self.old - 1)
        return Taps(positions, self.x.builder.literal(1, self.wide))


def _nearest(axis: _Axis) -> Tensor:
    for times in (1, 2):
        if axis.is_exactly(times):
            return axis.x.repeat_each(axis.index, times)
    ratio = _nearest_ratio(axis)
    if axis.on_cpu and axis.factor:
        by_size = axis.happens_to_be(1).where(1, axis.happens_to_be(2).where(0.5, ratio))
        ratio = _takes_channels_last_kernel(axis.out).where(by_size, ratio)
    return axis.read(axis.positions(torch.float32) * ratio)


def _nearest_ratio(axis: _Axis) -> Tensor:
    """On a GPU, eager's kernel for images copies an axis that keeps its size."""
    ratio = axis.ratio(torch.float32)
    return ratio if axis.on_cpu or axis.x.rank != 4 else axis.happens_to_be(1).where(1, ratio)


def _takes_channels_last_kernel(out: Result) -> Tensor:
    """Eager's rule on the CPU: a small image, or over three channels that are stored last."""
    _, channels, *sizes = out.shape
    stride, number = out.traced.stride(1), functools.partial(out.builder.literal, dtype=torch.int64)
    stored_last = len(sizes) > 1 and isinstance(stride, int) and stride == 1
    return (number(sum(sizes)) <= 128 * (len(sizes) == 2)) | (number(channels * stored_last) > 3)


def _nearest_exact(axis: _Axis) -> Tensor:
    if axis.is_exactly(1):
        return axis.x
    return axis.read((axis.positions(torch.float32) + 0.5) * _nearest_ratio(axis))


def _neighbour(filter: _Filter, axis: _Axis, position: Tensor, tap: Operand) -> Taps:
    """One of the old samples around each new one at `position`. They count from 0."""
    ratio, is_linear = axis.ratio(axis.wide), filter.radius == 1
    source = position * ratio if axis.align_corners else (position + 0.5) * ratio - 0.5
    if is_linear:
        source = source.max(0)
    # Where eager blends nothing, a neighbour's NaN must not come in by a weight of zero.
    copies = axis.happens_to_be(1) & is_linear if axis.on_cpu else axis.keeps_shape
    source = copies.where(position, source)
    below, offset = source.unary("floor"), tap - (filter.radius - 1)
    weights = filter.kernel((source - below - offset).unary("abs"))
    positions = copies.where(below, below + offset).to(torch.int64).clamp(0, axis.old - 1)
    return Taps(positions, weights)


def _blend(filter: _Filter, axis: _Axis) -> Tensor:
    if axis.is_exactly(1):
        return axis.x
    if same(axis.old, 1):
        return axis.x.repeat_each(axis.index, axis.new)
    position = axis.positions(axis.wide)
    taps = (_neighbour(filter, axis, position, tap) for tap in range(2 * filter.radius))
    return functools.reduce(operator.add, (axis.read(t.positions) * t.weights for t in taps))


def _blend_taps(filter: _Filter, axis: _Axis) -> Taps:
    if axis.is_exactly(1) or same(axis.old, 1):
        return axis.copying()
    shape = [2 * filter.radius, axis.new]
    tap, position = (axis.x.builder.iota(shape, each).to(axis.wide) for each in (0, 1))
    return _neighbour(filter, axis, position, tap)


def _antialias_taps(filter: _Filter, axis: _Axis) -> Taps:
    """The kernel widens with the step, so that every old sample counts."""
    old, new, builder = axis.old, axis.new, axis.x.builder
    if axis.is_exactly(1):
        return axis.copying()
    if axis.factor and not axis.align_corners:
        span: Extent = math.ceil(2 * filter.radius / axis.factor)
    else:
        steps = Size.max(new - axis.align_corners, 1)
        span = (2 * filter.radius * old + steps - 1) // steps
    shape = [Size.min(Size.max(span, 2 * filter.radius) + 1, old), new]
    ratio = axis.ratio(axis.wide)
    centre, width = (builder.iota([1, new], 1).to(axis.wide) + 0.5) * ratio, ratio.max(1)
    reach = width * filter.radius
    first = (centre - reach + 0.5).to(torch.int64).max(0)
    end = (centre + reach + 0.5).to(torch.int64).min(old)
    # Eager on the CPU leaves an axis alone that keeps its size.
    own, copies = builder.iota([1, new], 1), axis.happens_to_be(1) & axis.on_cpu
    position = copies.where(own, first) + builder.iota(shape)
    is_inside = position < copies.where(own + 1, end)
    distance = ((position.to(axis.wide) - centre + 0.5) / width).unary("abs")
    weights = is_inside.where(copies.where(1, filter.kernel(distance)), 0)
    total = weights.reduce("add", [0])
    # As both tables follow from the sum, one kernel makes them where sizes are dynamic.
    return Taps((is_inside & total.ne(0)).where(position, -1), weights / total)


def _axes(out: Result, images: Tensor, align_corners: bool, factors: Sequence[Any]) -> list[_Axis]:
    """The factors come as a list, or in turn."""
    old, new = images.shape[1:-1], out.shape[2:]
    if len(factors) == 1 and not isinstance(factors[0], int | float):
        factors = factors[0] or [None] * len(old)
    if any(isinstance(factor, Tensor) for factor in factors):
        raise UnsupportedError("a dynamic scale factor")
    growth = sum((a - b) * (a - b) for a, b in zip(old, new, strict=True))
    keeps_shape = out.builder.literal(growth, torch.int64).eq(0)
    return [
        _Axis(out, images, index, factor, align_corners, keeps_shape)
        for index, factor in enumerate(factors, 1)
    ]


def _in_turn(step: Callable[[_Axis], Tensor], images: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """As scalar work, which fuses into whatever reads it."""
    for axis in reversed(axes):
        images = step(replace(axis, x=images))
    return images


def _pick(
    step: Callable[[_Axis], Tensor], out: Result, x: Tensor, _: object, *factors: Any
) -> Tensor:
    layout = Layout.of(x, x.rank - 2)
    images = layout.enter(x)
    return layout.leave(_in_turn(step, images, _axes(out, images, False, factors)))


def _interpolate(
    filter: _Filter,
    antialias: bool,
    out: Result,
    x: Tensor,
    _: object,
    align_corners: bool,
    *factors: Any,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise UnsupportedError("interpolating integers")
    layout = Layout.of(x, x.rank - 2)
    images = layout.enter(x)
    axes = _axes(out, images, align_corners, factors)
    if all(axis.is_exactly(1) for axis in axes):
        return x
    # The channels of a pixel share its few taps, so scalar work is as fast as a kernel of its own.
    if not antialias and not layout.is_planar:
        return layout.leave(
            out.cast(_in_turn(functools.partial(_blend, filter), images.widen(), axes))
        )
    find = _antialias_taps if antialias else _blend_taps
    taps = [find(filter, axis).along(axis.index - 1, len(axes)) for axis in axes]
    return layout.leave(resample(images, taps, out.shape[2:]))


def _lower_resize(names: Sequence[str], lowering: Callable[..., Tensor], *first: Any) -> None:
    for op in (getattr(aten, name) for name in names):
        lowers(op.vec, op.default)(functools.partial(lowering, *first))


_LINEAR, _CUBIC = _Filter(linear_kernel, 1), _Filter(cubic_kernel, 2)
_PILLOWS_CUBIC = _Filter(functools.partial(cubic_kernel, a=-0.5), 2)

_lower_resize([f"upsample_nearest{rank}d" for rank in (1, 2, 3)], _pick, _nearest)
_lower_resize([f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)], _pick, _nearest_exact)
_lower_resize(
    ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    _interpolate,
    _LINEAR,
    False,
)
_lower_resize(["upsample_bicubic2d"], _interpolate, _CUBIC, False)
_lower_resize(["_upsample_bilinear2d_aa"], _interpolate, _LINEAR, True)
_lower_resize(["_upsample_bicubic2d_aa"], _interpolate, _PILLOWS_CUBIC, True)
