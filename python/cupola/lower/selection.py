"""Ops that keep some of a tensor's elements, so that their result's size depends on data."""

from collections.abc import Sequence

import torch

from cupola.base.formula import Extent
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Shape, Tensor, broadcast_shapes, product, stack

_MOST_COLUMNS = 16  # Rows are put in order by one sort for each column.


@lowers(aten.nonzero.default)
def nonzero(out: Result, x: Tensor) -> Tensor:
    return _as_rows(true_positions(x), x.shape)


@lowers(aten.nonzero_static.default)
def nonzero_static(out: Result, x: Tensor, *, size: Extent, fill_value: int) -> Tensor:
    positions, count = _true_first(x)
    rows = _as_rows(positions.pad(0, 0, size), x.shape)
    return (out.builder.iota(rows.shape) < count).where(rows, fill_value)


@lowers(aten.masked_select.default)
def masked_select(out: Result, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    return x.broadcast(shape).flatten().take(0, true_positions(mask.broadcast(shape)))


@lowers(aten._unique.default, aten._unique2.default)
def unique(out: Result, x: Tensor, *_: object) -> list[Tensor]:
    return _unique(x, None, is_sorted=True)


@lowers(aten.unique_dim.default)
def unique_along(out: Result, x: Tensor, axis: int, *_: object) -> list[Tensor]:
    return _unique(x, axis, is_sorted=True)


@lowers(aten.unique_consecutive.default)
def unique_consecutive(
    out: Result, x: Tensor, inverse: bool, counts: bool, axis: int | None
) -> list[Tensor]:
    return _unique(x, axis, is_sorted=False)


def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero. A mask is counted only once."""
    known = mask.builder.true_positions
    if mask.value not in known:
        known[mask.value] = mask.builder.prefix(*_true_first(mask))
    return known[mask.value]


def coordinates(positions: Tensor, shape: Shape) -> list[Tensor]:
    """Along each axis, of some row-major positions."""
    steps = [positions / product(shape[axis + 1 :]) for axis in range(len(shape))]
    return steps[:1] + [x.rem(size) for x, size in zip(steps[1:], shape[1:], strict=True)]


def _true_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """A vector that starts with the positions of the true elements, and how many those are."""
    mask = mask.flatten().to(torch.bool)
    found = mask.unary("compact")
    return found.slice(0, 1, mask.shape[0]), found.slice(0, 0, 1).reshape([])


def _as_rows(positions: Tensor, shape: Shape) -> Tensor:
    if not shape:
        return positions.builder.literal(0, torch.int64, [*positions.shape, 0])
    return stack(coordinates(positions, shape), 1)


def _unique(x: Tensor, axis: int | None, is_sorted: bool) -> list[Tensor]:
    """The first of each run of equal slices, the run that each slice is in, and their lengths."""
    slices = x.flatten() if axis is None else x.move_axis(axis, 0)
    builder, size = x.builder, slices.shape[0]
    order = _order_of(slices) if is_sorted else builder.iota([size])
    slices = slices.take(0, order) if is_sorted else slices
    rows = slices.reshape([size, product(slices.shape[1:])])
    differs = rows.ne(rows.pad(0, 1, size)).reduce("max", [1]).reshape([size])
    is_first = builder.literal(True, torch.bool, [size]).pad(0, 1, size).where(differs, True)
    runs, starts = is_first.to(torch.int64).scan("add", 0) - 1, true_positions(is_first)

    values = slices.take(0, starts)
    inverse = builder.literal(0, torch.int64, [size]).scatter([order], runs)
    lengths = _count_each(runs, starts.shape)
    if axis is None:
        return [values, inverse.reshape(x.shape), lengths]
    return [values.move_axis(0, axis), inverse, lengths]


def _order_of(slices: Tensor) -> Tensor:
    """The indices that sort the first axis, as words are sorted."""
    if slices.rank == 1:
        return slices.unary("sort", descending=0)
    size, width = slices.shape[0], product(slices.shape[1:])
    if not isinstance(width, int) or width > _MOST_COLUMNS:
        raise UnsupportedError(f"slices of more than {_MOST_COLUMNS} elements")
    rows, order = slices.reshape([size, width]), slices.builder.iota([size])
    for column in reversed(range(width)):
        keys = rows.slice(1, column, 1).reshape([size]).take(0, order)
        order = order.take(0, keys.unary("sort", descending=0))
    return order


def _count_each(values: Tensor, shape: Sequence[Extent]) -> Tensor:
    ones = values.builder.literal(1, torch.int64, values.shape)
    return values.builder.literal(0, torch.int64, shape).scatter([values], ones, "add")
