"""Sorting, selection by rank, and search in sorted rows."""

import torch

from cupola._core import Size
from cupola.base.formula import Extent, greatest, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.reductions import extreme
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Operand, Tensor, promote


@lowers(aten.sort.default)
def sort(out: Result, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    return _ranked(out, x, axis, descending, 0, x.at_least_1d().shape[axis])


@lowers(aten.sort.stable)
def stable_sort(
    out: Result, x: Tensor, *, stable: bool, dim: int, descending: bool
) -> list[Tensor]:
    return sort(out, x, dim, descending)


@lowers(aten.topk.default)
def topk(out: Result, x: Tensor, k: Extent, axis: int, largest: bool, _: object) -> list[Tensor]:
    if same(k, 1) and largest:  # A minimum would differ: it takes NaN, which sorts last.
        return extreme(out, "max", x, axis)
    return _ranked(out, x, axis, largest, 0, k)


@lowers(aten.kthvalue.default)
def kthvalue(out: Result, x: Tensor, k: Extent, axis: int, keepdim: bool) -> list[Tensor]:
    return _ranked(out, x, axis, False, k - 1, 1)


@lowers(aten.median.dim)
def median_along(out: Result, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    """The lower of two middle elements, or the first NaN."""
    middle = _ranked(out, x, axis, False, (x.at_least_1d().shape[axis] - 1) // 2, 1)
    largest = extreme(out, "max", x, axis)
    has_nan = largest[0].ne(largest[0])
    return [has_nan.where(a, b) for a, b in zip(largest, middle, strict=True)]


@lowers(aten.median.default)
def median(out: Result, x: Tensor) -> Tensor:
    if any(same(size, 0) for size in x.shape):
        raise UnsupportedError("an empty tensor")
    return median_along(out, x.flatten(), 0, False)[0]


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    out: Result,
    rows: Tensor,
    values: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    length, right = rows.shape[-1], right or side == "right"
    rows = rows if sorter is None else rows.take_along(-1, sorter)
    if rows.builder.is_counted(length):
        return _bisection(out, rows, values, right)
    dtype = promote(rows, values)
    (values,) = rows.builder.align([values], dtype, out.shape, exact=False)
    if rows.rank > 1:
        rows = rows.reshape([*values.shape[:-1], length])
    return rows.builder.add("search", [rows.to(dtype), values], out.dtype, right=int(right))


def _bisection(out: Result, rows: Tensor, values: Operand, right: bool) -> Tensor:
    """For a length that depends on data. It is unrolled for the longest row."""
    length = rows.shape[-1]
    rows = rows.pad(-1, 0, Size.max(length, 1))  # Even an empty row is probed.
    low, high = (rows.builder.literal(each, torch.int64, out.shape) for each in (0, length))
    for _ in range(min(greatest(length), 2**40).bit_length()):
        middle = (low + high) / 2
        index = middle.min(rows.shape[-1] - 1)
        probe = rows.take(0, index) if rows.rank == 1 else rows.take_along(-1, index)
        stays = (probe > values if right else probe >= values) | low.eq(high)
        low, high = stays.where(low, middle + 1), stays.where(middle, high)
    return out.cast(low)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(
    out: Result, values: Operand, rows: Tensor, *, out_int32: bool, right: bool
) -> Tensor:
    return searchsorted(out, rows, values, out_int32=out_int32, right=right)


def _ranked(
    out: Result, x: Tensor, axis: int, descending: bool, first: Extent, count: Extent
) -> list[Tensor]:
    """The elements of some consecutive ranks, and where they were."""
    x = x.at_least_1d().move_axis(axis, -1)
    if same(count, x.shape[-1]) or x.builder.is_counted(first, count):
        index = x.unary("sort", descending=int(descending)).slice(-1, first, count)
    else:
        index = x.unary("sort", descending=int(descending), ranks=[first, count])
    return [y.move_axis(-1, axis).reshape(out.shape) for y in (x.take_along(-1, index), index)]
