"""A value of the IR, with PyTorch's operators, type promotion and broadcasting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from cupola._core import Size
from cupola.base.float8 import FLOAT8, e4m3_saturates
from cupola.base.formula import Extent, greatest, same
from cupola.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from cupola.lower.builder import Builder

Shape: TypeAlias = Sequence[Extent]
Scalar: TypeAlias = Extent | float
Operand: TypeAlias = "Tensor | Scalar"

_LAST_TO_ROUND_DOWN = 464  # To 448, the greatest e4m3.
_ON_BOOLEANS = {"add": "bit_or", "max": "bit_or", "mul": "bit_and", "min": "bit_and"}
_AS_EXTREME = {"add": "max", "mul": "min"}  # Also on booleans.
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A cast or a view that would change nothing returns the tensor itself.

    `/` and `rem` are the IR's, so integers truncate. `==` is left alone: use `eq` and `ne`.
    """

    builder: Builder
    value: int
    dtype: torch.dtype
    shape: tuple[Extent, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        return axis % max(self.rank, 1)

    def axes(self, axes: int | Iterable[int] | None) -> list[int]:
        """In ascending order. None, or none at all, means every axis."""
        chosen = [axes] if isinstance(axes, int) else list(axes or ())
        named = {self.axis(axis) for axis in chosen}
        return [axis for axis in range(self.rank) if axis in named or not named]

    def count(self, axes: Iterable[int]) -> Extent:
        return product(self.shape[axis] for axis in axes)

    def unary(self, op: str, **attributes: Any) -> Tensor:
        return self.builder.add(op, [self], **attributes)

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        x = self
        if dtype == torch.float8_e4m3fn and not e4m3_saturates():
            x = x.to(torch.float32)
            x = (x.unary("abs") > _LAST_TO_ROUND_DOWN).where(math.nan, x)
        return self.builder.add("cast", [x], dtype)

    def widen(self) -> Tensor:
        """In the dtype that eager accumulates floats in."""
        if self.dtype in FLOAT8:  # PyTorch does not promote those.
            return self.to(torch.float32)
        return self.to(torch.promote_types(self.dtype, torch.float32))

    def reshape(self, shape: Shape) -> Tensor:
        if same_shape(shape, self.shape):
            return self
        self.builder.require_equal(product(self.shape), product(shape))
        return self.unary("reshape", shape=list(shape))

    def respell(self, shape: Shape) -> Tensor:
        """With the same sizes, spelled as given. Leading axes of size 1 may be added."""
        if same_shape(shape, self.shape):
            return self
        for ours, theirs in zip(reversed(self.shape), reversed(shape), strict=False):
            self.builder.require_equal(ours, theirs)
        return self.unary("reshape", shape=list(shape))

    def unsqueeze(self, axis: int) -> Tensor:
        axis %= self.rank + 1
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, axis: int) -> Tensor:
        axis = self.axis(axis)
        return self.reshape([*self.shape[:axis], *self.shape[axis + 1 :]])

    def split_axis(self, axis: int, *sizes: Extent) -> Tensor:
        axis = self.axis(axis)
        return self.reshape([*self.shape[:axis], *sizes, *self.shape[axis + 1 :]])

    def at_least_1d(self) -> Tensor:
        return self.reshape(self.shape or [1])

    def flatten(self) -> Tensor:
        return self.reshape([product(self.shape)])

    def permute(self, order: Iterable[int]) -> Tensor:
        order = [self.axis(axis) for axis in order]
        return self if order == sorted(order) else self.unary("permute", order=order)

    def transpose(self, a: int = -2, b: int = -1) -> Tensor:
        swap = {self.axis(a): b, self.axis(b): a}
        return self.permute(swap.get(axis, axis) for axis in range(self.rank))

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.permute(order)

    def broadcast(self, shape: Shape) -> Tensor:
        """Adds leading axes as needed. Sizes other than 1 must be equal, however spelled."""
        own = [1] * (len(shape) - self.rank) + list(self.shape)
        x = self.respell([1 if same(a, 1) else b for a, b in zip(own, shape, strict=True)])
        return x if same_shape(shape, x.shape) else x.unary("broadcast", shape=list(shape))

    def slice(self, axis: int, start: Extent, length: Extent, step: int = 1) -> Tensor:
        if same(start, 0) and step == 1 and same(length, self.shape[axis]):
            return self
        end = start + (length - 1) * step
        low, high = (start, end) if step > 0 else (end, start)
        for excess in (-1 * low, high + 1 - self.shape[axis]):
            self.builder.require_at_most(Size.min(length, excess), 0)
        return self.unary(
            "slice",
            shape=replaced(self.shape, axis, length),
            starts=replaced([0] * self.rank, axis, start),
            steps=replaced([1] * self.rank, axis, step),
        )

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def pad(self, axis: int, low: Extent, length: Extent) -> Tensor:
        """Puts `low` zeros in front, and as many behind as make up `length`. Either may crop."""
        if same(low, 0) and same(length, self.shape[axis]):
            return self
        shape = replaced(self.shape, axis, length)
        return self.unary("pad", shape=shape, low=replaced([0] * self.rank, axis, low))

    def repeat_each(self, axis: int, times: Extent) -> Tensor:
        """a, b becomes a, a, b, b."""
        if same(times, 1):
            return self
        axis, size = self.axis(axis), self.shape[axis]
        x = self.unsqueeze(axis + 1)
        x = x.broadcast(replaced(x.shape, axis + 1, times))
        return x.reshape(replaced(self.shape, axis, size * times))

    def gather(self, indices: Sequence[Tensor], shape: Shape) -> Tensor:
        """`self[*indices]`, where each index broadcasts to `shape`."""
        operands = [index.to(torch.int64).broadcast(shape) for index in indices]
        return self.builder.add("gather", [self, *operands])

    def take(self, axis: int, index: Tensor) -> Tensor:
        """Replaces an axis by those of `index`. A negative index is a fault."""
        axis = self.axis(axis)
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        shape = [*before, *index.shape, *after]
        indices = [
            *(self.builder.iota(shape, each) for each in range(len(before))),
            index.reshape([*index.shape, *[1] * len(after)]),
            *(self.builder.iota(shape, each) for each in range(-len(after), 0)),
        ]
        return self.gather(indices, shape)

    def along(self, axis: int) -> list[Tensor]:
        """An index for every axis: this one for `axis`, and each other axis's own coordinate."""
        return [
            self if each == self.axis(axis) else self.builder.iota(self.shape, each)
            for each in range(self.rank)
        ]

    def take_along(self, axis: int, index: Tensor) -> Tensor:
        return self.gather(index.along(axis), index.shape)

    def scatter(
        self,
        indices: Sequence[Tensor],
        updates: Tensor,
        combine: str = "copy",
        *,
        ordered: bool = False,
    ) -> Tensor:
        """With `updates` combined into `self[*indices]`. Each index broadcasts to their shape."""
        if self.dtype == torch.bool:
            combine = _AS_EXTREME.get(combine, combine)
        operands = [self, *(index.to(torch.int64).broadcast(updates.shape) for index in indices)]
        return self.builder.add(
            "scatter", [*operands, updates], combine=combine, ordered=int(ordered)
        )

    def scan(self, combine: str, axis: int) -> Tensor:
        if self.dtype == torch.bool:
            combine = _AS_EXTREME.get(combine, combine)
        return self.unary("scan", axis=self.axis(axis), combine=combine) if self.rank else self

    def reduce(self, combine: str, axes: Sequence[int]) -> Tensor:
        """The axes keep size 1."""
        if self.dtype == torch.bool:
            combine = _ON_BOOLEANS[combine]
        return self.unary("reduce", axes=list(axes), combine=combine) if axes else self

    def mean(self, axes: Sequence[int]) -> Tensor:
        """Widened, since a 16-bit float may hold neither the sum nor the count."""
        return self.widen().reduce("add", axes) / self.count(axes)

    def where(self, a: Operand, b: Operand) -> Tensor:
        """`a` where this is true, and `b` elsewhere."""
        choices = self.builder.align([a, b], promote(a, b), self.shape, exact=False)
        return self.builder.add("where", [self.broadcast(choices[0].shape), *choices])

    def binary(self, op: str, a: Operand, b: Operand) -> Tensor:
        """A scalar op on two operands, of which this is one."""
        dtype = promote(a, b)
        if dtype == torch.bool:
            op = _ON_BOOLEANS.get(op, op)
        return self.builder.add(op, self.builder.align([a, b], dtype, exact=op in _ARITHMETIC))

    def __neg__(self) -> Tensor:
        return self.unary("neg")

    def __invert__(self) -> Tensor:
        return self.unary("bit_not")

    def __add__(self, other: Operand) -> Tensor:
        return self.binary("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.binary("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.binary("div", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return self.binary("bit_and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.binary("bit_or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.binary("bit_xor", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.binary("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self.binary("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.binary("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.binary("le", other, self)

    def eq(self, other: Operand) -> Tensor:
        return self.binary("eq", self, other)

    def ne(self, other: Operand) -> Tensor:
        return self.binary("ne", self, other)

    def rem(self, other: Operand) -> Tensor:
        return self.binary("rem", self, other)

    def min(self, other: Operand) -> Tensor:
        return self.binary("min", self, other)

    def max(self, other: Operand) -> Tensor:
        return self.binary("max", self, other)

    def clamp(self, low: Operand, high: Operand) -> Tensor:
        return self.max(low).min(high)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The other axes must be equal, however spelled."""
    first = parts[0]
    parts = [part.respell(replaced(first.shape, axis, part.shape[axis])) for part in parts]
    return first.builder.add("concat", parts, axis=first.axis(axis)) if parts[1:] else first


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([part.unsqueeze(axis) for part in parts], axis)


def require_one_dtype(*operands: Tensor | None) -> None:
    """Eager insists on this for layers with weights, but export does not always check."""
    dtypes = dict.fromkeys(str(x.dtype) for x in operands if x is not None)
    if len(dtypes) > 1:
        raise InputError(f"mixes {' and '.join(dtypes)}: give the model and its inputs one dtype")
    if any(x is not None and x.dtype in FLOAT8 for x in operands):
        raise UnsupportedError("arithmetic in FP8")


def promote(a: Operand, b: Operand) -> torch.dtype:
    """The dtype that eager computes in, where numbers and 0-d tensors count for less."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.dtype == b.dtype:
            return a.dtype
        if a.dtype in FLOAT8 or b.dtype in FLOAT8:
            raise UnsupportedError("arithmetic in FP8")
    return torch.result_type(_representative(a), _representative(b))


def _representative(x: Operand) -> Any:
    if isinstance(x, Tensor):
        return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="cpu")
    return 1 if isinstance(x, Size) else x


def broadcast_shapes(*shapes: Shape) -> list[Extent]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((size for size in sizes if not same(size, 1)), 1) for sizes in columns][::-1]


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def replaced(sizes: Shape, axis: int, size: Extent) -> list[Extent]:
    result = list(sizes)
    result[axis] = size
    return result


def counter_for(size: Extent) -> torch.dtype:
    """The narrower of the two integers that can count so many elements."""
    return torch.int32 if greatest(size) < 2**31 else torch.int64


def product(sizes: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for size in sizes:
        result = result * size
    return result


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """ATen lets one stride, padding or window size stand for all the spatial axes."""
    return list(values) * count if len(values) == 1 else list(values)
