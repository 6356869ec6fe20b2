"""Ops that read at positions held in tensors."""

from collections.abc import Sequence

import torch

from cupola.errors import UnsupportedError
from cupola.formula import same
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, same_shape


@lowers(aten.embedding.default)
def embedding(out: Result, table: Tensor, index: Tensor, *_: object) -> Tensor:
    return table.take(0, index)


@lowers(aten.index_select.default)
def index_select(out: Result, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.reshape(x.shape or [1]).take(axis, index).reshape(out.shape)


@lowers(aten.gather.default)
def gather(out: Result, x: Tensor, axis: int, index: Tensor, **_: object) -> Tensor:
    x, shape = x.reshape(x.shape or [1]), out.shape or [1]
    indices = [
        index if each == x.axis(axis) else x.builder.iota(shape, each) for each in x.axes(None)
    ]
    return x.gather(indices, shape).reshape(out.shape)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def advanced_index(out: Result, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The indices' common shape replaces their axes if those are adjacent, and else comes first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise UnsupportedError("a mask as an index")
    common = max(index.rank for index in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    after = len(out.shape) - first - common
    kept = iter([*range(first), *range(first + common, len(out.shape))])

    def position(axis: int) -> Tensor:
        if axis not in given:
            return x.builder.iota(out.shape, next(kept))
        index = given[axis].to(torch.int64)
        index = (index < 0).where(index + x.shape[axis], index)
        return index.reshape([*index.shape, *[1] * after])

    return x.gather([position(axis) for axis in range(x.rank)], out.shape)


@lowers(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def upsample_nearest(out: Result, x: Tensor, _: object, factors: Sequence[float] | None) -> Tensor:
    if same_shape(x.shape, out.shape):
        return x
    for axis in range(2, x.rank):
        old, new = x.shape[axis], out.shape[axis]
        factor = factors[axis - 2] if factors else None
        # On the CPU, eager goes by the sizes alone where they are equal or doubled.
        by_size = factor in (None, 1, 2) or out.device.type == "cpu"
        if by_size and same(new, old):
            continue
        position = x.builder.iota([new])
        if by_size and same(new, old * 2):
            x = x.take(axis, position / 2)
        else:  # In float32, as eager rounds.
            ratio = 1 / factor if factor else x.builder.literal(old, torch.float32) / new
            x = x.take(axis, (position.to(torch.float32) * ratio).to(torch.int64).min(old - 1))
    return x
