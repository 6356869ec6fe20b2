"""Ops that rearrange elements without reading their values."""

import itertools
from collections.abc import Sequence

import torch

from cupola._core import Size
from cupola.base.formula import Extent, same
from cupola.capture.sizes import RangeError
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers, prims
from cupola.lower.tensor import Tensor, concat, replaced


@lowers(aten.alias.default, aten.detach.default, aten.clone.default, aten.contiguous.default)
@lowers(aten.lift_fresh_copy.default)
def identity(out: Result, x: Tensor, **_: object) -> Tensor:
    return x


@lowers(aten.view.default, aten.reshape.default, aten._unsafe_view.default)
@lowers(
    aten._reshape_copy.default,
    aten.view_as.default,
    aten.reshape_as.default,
    aten.unsqueeze.default,
)
@lowers(aten.flatten.using_ints, aten.unflatten.int, aten.view_copy.default)
def reshape(out: Result, x: Tensor, *_: object) -> Tensor:
    return x.reshape(out.shape)


@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(out: Result, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """A case's conditions keep a size of 1 away, unless that depends on data."""
    if out.builder.is_counted(*(x.shape[axis] for axis in x.axes(axes))):
        raise RangeError("a dynamic axis that may be 1: name the axes to squeeze")
    return x.reshape(out.shape)


@lowers(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default)
def expand(out: Result, x: Tensor, *_: object, **__: object) -> Tensor:
    return x.broadcast(out.shape)


@lowers(prims.broadcast_in_dim.default)
def broadcast_in_dim(out: Result, x: Tensor, _: object, axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(out.shape))]).broadcast(out.shape)


@lowers(aten.repeat.default)
def repeat(out: Result, x: Tensor, counts: Sequence[Extent]) -> Tensor:
    sizes = [1] * (len(counts) - x.rank) + list(x.shape)
    spread = x.reshape([each for size in sizes for each in (1, size)])
    tiles = spread.broadcast([*itertools.chain(*zip(counts, sizes, strict=True))])
    return tiles.reshape(out.shape)


@lowers(aten.permute.default, aten.permute_copy.default)
def permute(out: Result, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(order)


@lowers(aten.transpose.int, aten.t.default, aten.mT.default)
def transpose(out: Result, x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    return x.transpose(a, b)


@lowers(aten.numpy_T.default)
def reverse_axes(out: Result, x: Tensor) -> Tensor:
    return x.permute(reversed(range(x.rank)))


@lowers(aten.flip.default)
def flip(out: Result, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.rank else ():
        x = x.flip(axis)
    return x


@lowers(aten.slice.Tensor)
def slice_(
    out: Result, x: Tensor, axis: int, start: Extent | None, end: Extent | None, step: Extent
) -> Tensor:
    if isinstance(step, int):
        return x.slice(axis, *span(x.shape[axis], start, end, step))
    first, _, _ = span(x.shape[axis], start, end, 1)
    return x.take(axis, x.builder.iota([out.shape[axis]]) * step + first)


@lowers(aten.select.int)
def select(out: Result, x: Tensor, axis: int, index: Extent) -> Tensor:
    size = x.shape[axis]
    index = wrapped(index, size)
    if Size.is_less(-1, index) and Size.is_less(index, size):
        return x.slice(axis, index, 1).reshape(out.shape)
    # Some dynamic size may put it out of range, which a gather reports.
    return x.take(axis, out.builder.literal(index, torch.int64))


@lowers(aten.split_with_sizes.default, aten.split.sizes)
def split_with_sizes(out: Result, x: Tensor, lengths: Sequence[Extent], axis: int) -> list[Tensor]:
    starts = itertools.accumulate(lengths, initial=0)
    return [x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@lowers(aten.split.Tensor, aten.chunk.default)
def split(out: Result, x: Tensor, _: object, axis: int) -> list[Tensor]:
    """Parts as long as the first, but for the last."""
    size, length = x.shape[axis], out.shape[axis]
    starts = [length * index for index in range(out.count)]
    lengths = [*[length] * (out.count - 1), size - starts[-1]]
    return split_with_sizes(out, x, lengths, axis)


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(out: Result, x: Tensor, axis: int) -> list[Tensor]:
    return [select(out, x, axis, index) for index in range(out.count)]


@lowers(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(out: Result, parts: Sequence[Tensor], axis: int) -> Tensor:
    # An empty 1-d tensor may join tensors of any rank.
    parts = [x for x in parts if x.rank == len(out.shape) and not same(x.shape[axis], 0)]
    return concat([out.cast(x) for x in parts], axis) if parts else out.full(0)


@lowers(aten.stack.default)
def stack(out: Result, parts: Sequence[Tensor], axis: int) -> Tensor:
    return cat(out, [x.unsqueeze(axis) for x in parts], axis)


@lowers(aten.diagonal.default)
def diagonal(out: Result, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    """Every element that is one row and one column past the last: a slice of the flat matrix."""
    rows, columns, length = x.axis(rows), x.axis(columns), out.shape[-1]
    if same(length, 0):
        return out.full(0)
    x = x.permute([*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns])
    width = x.shape[-1]
    x = x.reshape([*x.shape[:-2], x.shape[-2] * width])
    start = offset if offset >= 0 else width * -offset
    if isinstance(width, int):
        return x.slice(-1, start, length, width + 1)
    return x.take(-1, x.builder.iota([length]) * (width + 1) + start)


@lowers(aten.roll.default)
def roll(out: Result, x: Tensor, shifts: Sequence[Extent], axes: Sequence[int]) -> Tensor:
    x = x if axes and x.rank else x.flatten()
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size = x.shape[axis]
        if same(size, 0):
            continue
        if isinstance(size, int) and isinstance(shift, int):
            once = x.unsqueeze(x.axis(axis))
            twice = once.broadcast(replaced(once.shape, x.axis(axis), 2))
            x = twice.reshape(replaced(x.shape, axis, 2 * size)).slice(axis, -shift % size, size)
        else:
            x = x.take(axis, (x.builder.iota([size]) + (size - shift % size)).rem(size))
    return x.reshape(out.shape)


def wrapped(index: Extent, size: Extent) -> Extent:
    if Size.is_less(index, 0):
        return index + size
    if not Size.is_less(-1, index):
        raise UnsupportedError("a position whose sign depends on a dynamic size")
    return index


def span(
    size: Extent, start: Extent | None, end: Extent | None, step: Extent
) -> tuple[Extent, Extent, int]:
    """The start, length and step of a Python slice."""

    def clamp(bound: Extent) -> Extent:
        if isinstance(bound, int) and abs(bound) >= 2**62:  # ATen's spelling of an open end.
            return size if bound > 0 else 0
        return Size.min(Size.max(wrapped(bound, size), 0), size)

    if not isinstance(step, int):
        raise UnsupportedError("a dynamic step")
    start, end = 0 if start is None else clamp(start), size if end is None else clamp(end)
    return start, (Size.max(end - start, 0) + step - 1) // step, step
