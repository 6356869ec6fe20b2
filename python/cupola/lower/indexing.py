"""Ops that read at positions held in tensors."""

from collections.abc import Sequence

import torch

from cupola.base.formula import Extent, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.selection import coordinates, true_positions
from cupola.lower.tensor import Shape, Tensor, broadcast_shapes, require_one_dtype

_BAG_MODES = ("sum", "mean", "max")  # In the order of ATen's codes.


@lowers(aten.embedding.default)
def embedding(out: Result, table: Tensor, index: Tensor, *_: object) -> Tensor:
    return table.take(0, index)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    out: Result,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    skipped: int,
) -> list[Tensor]:
    """The other results serve the backward pass."""
    require_one_dtype(table, weights)
    dtype = torch.promote_types(index.dtype, offsets.dtype)
    operands = [table, index.to(dtype), offsets.to(dtype)]
    if weights is not None:
        operands.append(weights.reshape(index.shape))
    shape = [offsets.shape[0] - int(include_last_offset), table.shape[1]]
    bags = table.builder.add(
        "bag", operands, shape=shape, mode=_BAG_MODES[mode], skipped=[max(skipped, -1)]
    )
    return [bags.reshape(out.shape)]


@lowers(aten.index_select.default)
def index_select(out: Result, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.at_least_1d().take(axis, index).reshape(out.shape)


@lowers(aten.take.default)
def take(out: Result, x: Tensor, index: Tensor) -> Tensor:
    return advanced_index(out, x.flatten(), [index])


@lowers(aten.gather.default)
def gather(out: Result, x: Tensor, axis: int, index: Tensor, **_: object) -> Tensor:
    if any(same(size, 0) for size in out.shape):
        return out.full(0)
    return x.at_least_1d().take_along(axis, index.at_least_1d()).reshape(out.shape)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def advanced_index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x.gather(*advanced_positions(x, indices))


def advanced_positions(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], Shape]:
    """For `x[*indices]`, an index for each axis of `x`, and the shape that they broadcast to.

    The indices' common shape replaces their axes if those are adjacent, and else comes first.
    """
    given = {axis: index for axis, index in enumerate(_without_masks(indices)) if index is not None}
    common = broadcast_shapes(*(index.shape for index in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for axis, size in enumerate(x.shape) if axis not in given]
    shape = [*others[:first], *common, *others[first:]]
    kept = iter([*range(first), *range(first + len(common), len(shape))])

    def position(axis: int) -> Tensor:
        if axis not in given:
            return x.builder.iota(shape, next(kept))
        index = from_start(given[axis], x.shape[axis])
        return index.reshape([*index.shape, *[1] * (len(others) - first)])

    return [position(axis) for axis in range(x.rank)], shape


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A mask stands for the coordinates of its true elements."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            plain.append(index)
        elif not index.rank:
            raise UnsupportedError("a mask with no axes")
        else:
            plain += coordinates(true_positions(index), index.shape)
    return plain


def from_start(index: Tensor, size: Extent) -> Tensor:
    """A negative index counts from the end."""
    index = index.to(torch.int64)
    return (index < 0).where(index + size, index)


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)
