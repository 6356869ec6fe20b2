"""Ops that write at positions held in tensors. Each scatters straight into its operand, so that
the engine can update a cache in place."""

import math
from collections.abc import Sequence

import torch

from cupola._core import Size
from cupola.base.formula import Extent, greatest, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.indexing import advanced_positions, from_start, is_mask
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Operand, Scalar, Tensor, counter_for, product, replaced
from cupola.lower.views import span, wrapped

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_LARGE = 2**20  # With fewer elements, a pass over them takes about as long as a launch.


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    out: Result, x: Tensor, axis: int, index: Tensor, source: Operand, *, reduce: str = ""
) -> Tensor:
    how = {"": None, "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(out, x, axis, index, source, how)


@lowers(aten.scatter_add.default, aten.scatter_reduce.two)
def scatter_reduce(
    out: Result,
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Operand,
    how: str | None = "sum",
    *,
    include_self: bool = True,
) -> Tensor:
    if same(product(index.shape), 0):
        return x
    x, index = x.at_least_1d(), index.at_least_1d()
    if isinstance(source, Tensor):  # It may be larger than the index.
        source = source.at_least_1d()
        for each, size in enumerate(index.shape):
            source = source.slice(each, 0, size)
    updates = x.builder.align([source], x.dtype, index.shape, exact=False)[0]
    return _reduce(x, index.along(axis), updates, how, include_self).reshape(out.shape)


@lowers(aten.index_copy.default, aten.index_reduce.default)
def index_reduce(
    out: Result,
    x: Tensor,
    axis: int,
    index: Tensor,
    source: Operand,
    how: str | None = None,
    *,
    include_self: bool = True,
) -> Tensor:
    x, axis = x.at_least_1d(), x.axis(axis)
    shape = replaced(x.shape, axis, product(index.shape))
    index = index.reshape([shape[axis], *[1] * (x.rank - axis - 1)]).broadcast(shape)
    updates = x.builder.align([source], x.dtype, shape, exact=False)[0]
    return _reduce(x, index.along(axis), updates, how, include_self).reshape(out.shape)


@lowers(aten.index_add.default)
def index_add(
    out: Result, x: Tensor, axis: int, index: Tensor, source: Tensor, *, alpha: Scalar
) -> Tensor:
    return index_reduce(out, x, axis, index, out.cast(source * alpha), "sum")


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(out: Result, x: Tensor, axis: int, index: Tensor, value: Operand) -> Tensor:
    size = x.at_least_1d().shape[axis]
    index = from_start(index, size)
    is_large = greatest(product(x.shape)) >= _LARGE
    if (
        not is_large
        or x.axis(axis) < x.rank - 1
        or 4 * greatest(product(index.shape)) < greatest(size)
    ):
        return index_reduce(out, x, axis, index, value)
    # So many columns touch nearly all sectors, and one pass over them is quicker.
    index = index.flatten()
    marks = x.builder.literal(True, torch.bool, index.shape)
    is_filled = x.builder.literal(False, torch.bool, [size]).scatter([index], marks)
    return is_filled.where(x.builder.align([value], x.dtype, x.shape, exact=False)[0], x)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        return _put_under_mask(x, *given[0], out.cast(values), accumulate)
    positions, shape = advanced_positions(x, indices)
    updates = _without_leading_ones(out.cast(values), len(shape)).broadcast(shape)
    # Unlike its other sums of this kind, eager's are the same on every run here.
    ordered = accumulate and x.dtype.is_floating_point
    return x.scatter(positions, updates, "add" if accumulate else "copy", ordered=ordered)


@lowers(aten.put.default)
def put(out: Result, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat = index_put(out, x.flatten(), [index.flatten()], source.flatten(), accumulate)
    return flat.reshape(out.shape)


@lowers(aten.masked_scatter.default)
def masked_scatter(out: Result, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = x.broadcast(out.shape), mask.broadcast(out.shape)
    if same(product(source.shape), 0):
        raise UnsupportedError("an empty source")
    return mask.where(_by_rank(source.flatten(), 0, mask), x)


@lowers(aten.select_scatter.default)
def select_scatter(out: Result, x: Tensor, source: Tensor, axis: int, index: Extent) -> Tensor:
    position = x.builder.literal(wrapped(index, x.shape[axis]), torch.int64)
    return index_reduce(out, x, axis, position, source.unsqueeze(axis))


@lowers(aten.slice_scatter.default)
def slice_scatter(
    out: Result,
    x: Tensor,
    source: Tensor,
    axis: int,
    start: Extent | None,
    end: Extent | None,
    step: Extent,
) -> Tensor:
    start, length, step = span(x.shape[axis], start, end, step)
    if same(length, x.shape[axis]):
        return out.full(source)
    positions = x.builder.iota([x.shape[axis]]).slice(0, start, length, step)
    return index_reduce(out, x, axis, positions, source)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(
    out: Result, x: Tensor, source: Tensor, offset: int, rows: int, columns: int
) -> Tensor:
    kept = [x.shape[axis] for axis in range(x.rank) if axis not in x.axes([rows, columns])]
    length = Size.min(x.shape[rows] - max(-offset, 0), x.shape[columns] - max(offset, 0))
    source = source.respell([*kept, Size.max(length, 0)])
    others = (x.builder.iota(source.shape, axis) for axis in range(source.rank))
    step = x.builder.iota(source.shape, -1)
    diagonal = {x.axis(rows): step + max(-offset, 0), x.axis(columns): step + max(offset, 0)}
    positions = [diagonal.get(axis) or next(others) for axis in range(x.rank)]
    return x.scatter(positions, out.cast(source))


def _reduce(
    x: Tensor, positions: Sequence[Tensor], updates: Tensor, how: str | None, include_self: bool
) -> Tensor:
    if how is None:
        return x.scatter(positions, updates)

    if x.dtype in (torch.float16, torch.bfloat16) and how not in ("amax", "amin"):
        if how == "mean" or not _are_few(updates, x):
            return _reduce(x.widen(), positions, updates.widen(), how, include_self).to(x.dtype)
        # Only the elements that are updated are widened.
        old = x.gather(positions, updates.shape).widen()
        wide = x.builder.blank(old.dtype, x.shape).scatter(positions, old)
        wide = _reduce(wide, positions, updates.widen(), how, include_self)
        return x.scatter(positions, wide.gather(positions, updates.shape).to(x.dtype))

    def each(value: Scalar, dtype: torch.dtype) -> Tensor:
        return x.builder.literal(value, dtype, updates.shape)

    if not include_self:
        x = x.scatter(positions, each(_identity(_COMBINE[how], x.dtype), x.dtype))
    x = x.scatter(positions, updates, _COMBINE[how])
    if how != "mean":
        return x
    # Eager too counts in the floats themselves, whose atomics a GPU can take in runs.
    dtype = x.dtype if x.dtype.is_floating_point else torch.int32
    counts = x.builder.literal(include_self, dtype, x.shape)
    counts = counts.scatter(positions, each(1, dtype), "add").max(1).to(x.dtype)
    return x / counts if x.dtype.is_floating_point else x / counts - (x.rem(counts) < 0).to(x.dtype)


def _are_few(updates: Tensor, x: Tensor) -> bool:
    """Whether three passes over the updates are quicker than two over all of `x`."""
    most_updates, most = (greatest(product(each.shape)) for each in (updates, x))
    return most >= _LARGE and 2 * most_updates <= most


def _identity(combine: str, dtype: torch.dtype) -> Scalar:
    if combine in ("add", "mul") or dtype == torch.bool:
        return combine in ("mul", "min")
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def _put_under_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x[..., mask] = values`, as a choice for each element, so that no size depends on data."""
    after = x.rank - axis - mask.rank
    mask, values = mask.to(torch.bool), _without_leading_ones(values, axis + 1 + after)
    if values.rank > after:
        chosen = values.rank - after - 1
        if same(values.shape[chosen], 0):
            raise UnsupportedError("an empty source")
        if same(values.shape[chosen], 1):
            values = values.split_axis(chosen, *[1] * mask.rank)
        else:
            values = _by_rank(values, chosen, mask)
    return mask.reshape([*mask.shape, *[1] * after]).where(x + values if accumulate else values, x)


def _by_rank(values: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Deals an axis out to a mask's true elements. The rest get some value in any case."""
    counts = mask.flatten().to(counter_for(product(mask.shape))).scan("add", 0)
    ranks = (counts.to(torch.int64) - 1).max(0).reshape(mask.shape)
    return values.pad(axis, 0, Size.max(values.shape[axis], 1)).take(axis, ranks)


def _without_leading_ones(x: Tensor, rank: int) -> Tensor:
    return x.reshape(x.shape[max(x.rank - rank, 0) :])
