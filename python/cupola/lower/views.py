"""Ops that rearrange elements without reading their values."""

import itertools
from collections.abc import Sequence

import torch

from cupola._core import Size
from cupola.errors import UnsupportedError
from cupola.formula import Extent, same
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Scalar, Tensor, concat, replaced


@lowers(aten.alias.default, aten.detach.default, aten.clone.default, aten.contiguous.default)
@lowers(aten.lift_fresh_copy.default)
def identity(out: Result, x: Tensor, **_: object) -> Tensor:
    return x


@lowers(aten.view.default, aten.reshape.default, aten._unsafe_view.default)
@lowers(aten.view_as.default, aten.reshape_as.default, aten.unsqueeze.default)
@lowers(aten.flatten.using_ints, aten.unflatten.int)
def reshape(out: Result, x: Tensor, *_: object) -> Tensor:
    return x.reshape(out.shape)


@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(out: Result, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    for size in (x.shape[axis] for axis in x.axes(axes)):
        if isinstance(size, Size) and not Size.is_less(1, size):
            raise UnsupportedError("a dynamic axis that may be 1: name the axes to squeeze")
    return x.reshape(out.shape)


@lowers(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default)
def expand(out: Result, x: Tensor, *_: object, **__: object) -> Tensor:
    return x.broadcast(out.shape)


@lowers(aten.repeat.default)
def repeat(out: Result, x: Tensor, counts: Sequence[Extent]) -> Tensor:
    sizes = [1] * (len(counts) - x.rank) + list(x.shape)
    spread = x.reshape([each for size in sizes for each in (1, size)])
    tiles = spread.broadcast([*itertools.chain(*zip(counts, sizes, strict=True))])
    return tiles.reshape(out.shape)


@lowers(aten.permute.default)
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
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.slice.Tensor)
def slice_(
    out: Result, x: Tensor, axis: int, start: Extent | None, end: Extent | None, step: Extent
) -> Tensor:
    return x.slice(axis, *_span(x.shape[axis], start, end, step))


@lowers(aten.select.int)
def select(out: Result, x: Tensor, axis: int, index: Extent) -> Tensor:
    size = x.shape[axis]
    index = _from_start(index, size)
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


@lowers(aten.unbind.int)
def unbind(out: Result, x: Tensor, axis: int) -> list[Tensor]:
    return [select(out, x, axis, index) for index in range(out.count)]


@lowers(aten.cat.default)
def cat(out: Result, parts: Sequence[Tensor], axis: int) -> Tensor:
    # An empty 1-d tensor may join tensors of any rank.
    parts = [x for x in parts if x.rank == len(out.shape) and not same(x.shape[axis], 0)]
    return concat([out.cast(x) for x in parts], axis) if parts else out.full(0)


@lowers(aten.stack.default)
def stack(out: Result, parts: Sequence[Tensor], axis: int) -> Tensor:
    return cat(out, [x.unsqueeze(axis) for x in parts], axis)


@lowers(aten.constant_pad_nd.default)
def constant_pad(out: Result, x: Tensor, amounts: Sequence[Extent], value: Scalar) -> Tensor:
    low = [0] * (x.rank - len(amounts) // 2) + list(amounts[::2])[::-1]
    padded = x.unary("pad", shape=out.shape, low=low)
    if isinstance(value, int | float) and value == 0:
        return padded
    inside = x.builder.literal(True, torch.bool, x.shape).unary("pad", shape=out.shape, low=low)
    return inside.where(padded, out.full(value))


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
    start, length, step = _span(x.shape[axis], start, end, step)
    if same(length, 0):
        return x
    source = out.cast(source).broadcast(replaced(x.shape, axis, length))
    offset = out.builder.iota(x.shape, axis) - start
    written = (offset >= 0) & (offset < length * step) & offset.rem(step).eq(0)
    # Each element is repeated `step` times, then moved to `start`: both are views.
    axis = x.axis(axis)
    repeated = source.unsqueeze(axis + 1)
    repeated = repeated.broadcast(replaced(repeated.shape, axis + 1, step))
    repeated = repeated.reshape(replaced(x.shape, axis, length * step))
    placed = repeated.unary("pad", shape=list(x.shape), low=replaced([0] * x.rank, axis, start))
    return written.where(placed, x)


def _from_start(index: Extent, size: Extent) -> Extent:
    if Size.is_less(index, 0):
        return index + size
    if not Size.is_less(-1, index):
        raise UnsupportedError("a position whose sign depends on a dynamic size")
    return index


def _span(
    size: Extent, start: Extent | None, end: Extent | None, step: Extent
) -> tuple[Extent, Extent, int]:
    """The start, length and step of a Python slice."""

    def clamp(bound: Extent) -> Extent:
        if isinstance(bound, int) and abs(bound) >= 2**62:  # ATen's spelling of an open end.
            return size if bound > 0 else 0
        return Size.min(Size.max(_from_start(bound, size), 0), size)

    if not isinstance(step, int):
        raise UnsupportedError("a dynamic step")
    start, end = 0 if start is None else clamp(start), size if end is None else clamp(end)
    return start, (Size.max(end - start, 0) + step - 1) // step, step
