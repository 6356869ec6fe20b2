"""Sums, extremes and statistics along axes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers, prims
from cupola.lower.tensor import Tensor

Axes: TypeAlias = int | Sequence[int] | None
_PART = 4096
_LONG = 2**23  # A shorter vector is still in the cache when it is read again.


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum.default)
def total(out: Result, x: Tensor, axes: Axes = None, *_: object, **__: object) -> Tensor:
    return _finish(out, _accumulator(out, x).reduce("add", x.axes(axes)))


@lowers(aten.prod.default, aten.prod.dim_int)
def product(out: Result, x: Tensor, axes: Axes = None, *_: object, **__: object) -> Tensor:
    return _finish(out, _accumulator(out, x).reduce("mul", x.axes(axes)))


@lowers(aten.mean.default, aten.mean.dim)
def mean(out: Result, x: Tensor, axes: Axes = None, *_: object, **__: object) -> Tensor:
    return _finish(out, _accumulator(out, x).mean(x.axes(axes)))


@lowers(aten.amax.default, aten.max.default)
def amax(out: Result, x: Tensor, axes: Axes = None, *_: object) -> Tensor:
    return _finish(out, _best(x, "max", x.axes(axes)))


@lowers(aten.amin.default, aten.min.default)
def amin(out: Result, x: Tensor, axes: Axes = None, *_: object) -> Tensor:
    return _finish(out, _best(x, "min", x.axes(axes)))


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(out: Result, x: Tensor, axes: Axes = None, *_: object) -> Tensor:
    return _finish(out, x.to(torch.bool).reduce("max", [] if axes == [] else x.axes(axes)))


@lowers(aten.all.default, aten.all.dim, aten.all.dims)
def all_(out: Result, x: Tensor, axes: Axes = None, *_: object) -> Tensor:
    return _finish(out, x.to(torch.bool).reduce("min", [] if axes == [] else x.axes(axes)))


@lowers(aten.argmax.default)
def argmax(out: Result, x: Tensor, axis: int | None, keepdim: bool) -> Tensor:
    return extreme(out, "max", x, axis)[1]


@lowers(aten.argmin.default)
def argmin(out: Result, x: Tensor, axis: int | None, keepdim: bool) -> Tensor:
    return extreme(out, "min", x, axis)[1]


@lowers(aten.max.dim)
def max_along(out: Result, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    return extreme(out, "max", x, axis)


@lowers(aten.min.dim)
def min_along(out: Result, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    return extreme(out, "min", x, axis)


@lowers(aten.var_mean.correction)
def var_mean(
    out: Result, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool
) -> list[Tensor]:
    return [_finish(out, variance_of(x, axes, correction)), mean(out, x, axes)]


@lowers(aten.std_mean.correction)
def std_mean(out: Result, x: Tensor, axes: Axes, **options: Any) -> list[Tensor]:
    return [std(out, x, axes, **options), mean(out, x, axes)]


@lowers(aten.var.correction)
def var(out: Result, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Tensor:
    return _finish(out, variance_of(x, axes, correction))


@lowers(aten.std.correction)
def std(out: Result, x: Tensor, axes: Axes, *, correction: float | None, keepdim: bool) -> Tensor:
    return _finish(out, variance_of(x, axes, correction).unary("sqrt"))


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    out: Result, x: Tensor, order: float, axes: Axes, *_: object, **__: object
) -> Tensor:
    return _finish(out, norm(_accumulator(out, x), order, x.axes(axes)))


def norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    size = x.unary("abs")
    if math.isinf(order):
        return size.reduce("max" if order > 0 else "min", axes)
    if order in (0, 1):
        return (size if order else size.ne(0).to(size.dtype)).reduce("add", axes)
    if order == 2:
        return (size * size).reduce("add", axes).unary("sqrt")
    total = size.binary("pow", size, order).reduce("add", axes)
    return total.binary("pow", total, 1 / order)


def _accumulator(out: Result, x: Tensor) -> Tensor:
    return out.cast(x).widen() if out.dtype.is_floating_point else out.cast(x)


def _finish(out: Result, reduced: Tensor) -> Tensor:
    return out.cast(reduced).reshape(out.shape)


def _best(x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
    x.builder.require_some(x.count(axes))
    return x.reduce(combine, axes)


def extreme(out: Result, combine: str, x: Tensor, axis: int | None) -> list[Tensor]:
    """The extreme and its first position. NaN beats every number."""
    if axis is None or not x.rank:
        x, axis = x.flatten(), 0
    is_long = x.rank == 1 and isinstance(x.shape[0], int) and x.shape[0] >= _LONG
    found = _in_best_part(x, combine) if is_long else _with_position(x, combine, axis)
    return [each.reshape(out.shape) for each in found]


def _with_position(x: Tensor, combine: str, axis: int) -> tuple[Tensor, Tensor]:
    axes = x.axes(axis)
    best = _best(x, combine, axes)
    found = x.eq(best) | x.ne(x) if x.dtype.is_floating_point else x.eq(best)
    return best, found.where(x.builder.iota(x.shape, axis), x.shape[axis] - 1).reduce("min", axes)


def _in_best_part(x: Tensor, combine: str) -> tuple[Tensor, Tensor]:
    """Reads a long vector once, and then only its best whole part and what is left at its end."""
    parts, left = x.shape[0] // _PART, x.shape[0] % _PART
    cut = x.slice(0, 0, parts * _PART).reshape([parts, _PART])
    _, part = _with_position(_best(cut, combine, [1]).reshape([parts]), combine, 0)

    def in_vector(place: Tensor) -> Tensor:
        return place + (place < _PART).where(part, parts - 1) * _PART

    best, place = _with_position(x.take(0, in_vector(x.builder.iota([_PART + left]))), combine, 0)
    return best, in_vector(place)


def variance_of(x: Tensor, axes: Axes, correction: float | None) -> Tensor:
    x, axes = x.widen(), x.axes(axes)
    deviation = x - x.mean(axes)
    freedom = x.builder.literal(x.count(axes), x.dtype) - (1 if correction is None else correction)
    return (deviation * deviation).reduce("add", axes) / freedom.max(0)
