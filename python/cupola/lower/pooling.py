"""Max, average and adaptive pooling. The IR's `pool` has channels last."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cupola.errors import UnsupportedError
from cupola.formula import same
from cupola.lower.builder import Result
from cupola.lower.registry import Lowering, aten, lowers
from cupola.lower.tensor import Operand, Tensor, per_axis, product, same_shape


@dataclass(frozen=True)
class _Window:
    sizes: list[int]
    strides: list[int]
    padding: list[int]
    dilations: list[int]

    @staticmethod
    def of(
        spatial: int,
        sizes: Sequence[int],
        strides: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilations: Sequence[int] = (1,),
    ) -> "_Window":
        parts = (sizes, strides or sizes, padding, dilations)
        return _Window(*(per_axis(part, spatial) for part in parts))

    def pool(self, combine: str, x: Tensor, out: Result) -> Tensor:
        """Takes and gives channels first, with or without a batch axis."""
        spatial = len(self.sizes)
        if same_shape(self.sizes, x.shape[-spatial:]) and not any(self.padding):
            return x.reduce(combine, range(x.rank - spatial, x.rank))
        if not all(isinstance(size, int) for size in (*self.sizes, *self.strides)):
            raise UnsupportedError("a window of dynamic size that is not the whole image")
        x = (x if x.rank == spatial + 2 else x.unsqueeze(0)).move_axis(1, -1)
        pooled = x.unary(
            "pool",
            shape=[x.shape[0], *out.shape[-spatial:], x.shape[-1]],
            combine=combine,
            dilations=self.dilations,
            padding=self.padding,
            strides=self.strides,
            window=self.sizes,
        )
        return pooled.move_axis(-1, 1).reshape(out.shape)


def _lowers_each_rank(*names: str) -> Callable[[Lowering], Lowering]:
    """Registers a lowering for 1-d to 3-d. It is first given the number of spatial axes."""

    def register(function: Lowering) -> Lowering:
        for name, spatial in itertools.product(names, (1, 2, 3)):
            if op := getattr(aten, name.format(spatial), None):
                lowers(op.default)(functools.partial(function, spatial))
        return function

    return register


@_lowers_each_rank("max_pool{}d")
def max_pool(
    spatial: int,
    out: Result,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    return _Window.of(spatial, sizes, strides, padding, dilations).pool("max", x, out)


@_lowers_each_rank("max_pool{}d_with_indices")
def max_pool_with_indices(*args: object) -> list[Tensor]:
    return [max_pool(*args)]


@_lowers_each_rank("avg_pool{}d")
def avg_pool(
    spatial: int,
    out: Result,
    x: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: "Operand | None" = None,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise UnsupportedError("an average of integers")
    window = _Window.of(spatial, sizes, strides, padding)
    if divisor is None and not ceil_mode and (count_padding or not any(window.padding)):
        divisor = product(window.sizes)
    elif divisor is None:
        counts = [_count(window, axis, x, out, count_padding) for axis in range(-spatial, 0)]
        divisor = functools.reduce(Tensor.__mul__, counts)
    return out.cast(window.pool("add", x.widen(), out) / divisor)


@_lowers_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
def adaptive_avg_pool(spatial: int, out: Result, x: Tensor, _: object) -> Tensor:
    return out.cast(_adaptive("add", spatial, x.widen(), out))


@_lowers_each_rank("adaptive_max_pool{}d")
def adaptive_max_pool(spatial: int, out: Result, x: Tensor, _: object) -> list[Tensor]:
    return [_adaptive("max", spatial, x, out)]


def _count(window: _Window, axis: int, x: Tensor, out: Result, count_padding: bool) -> Tensor:
    """How many positions each window averages along one axis. `axis` counts from the end."""
    padding = window.padding[axis]
    margin = padding if count_padding else 0
    position = x.builder.iota([out.shape[axis], *[1] * (-1 - axis)])
    start = position * window.strides[axis] - padding
    return (start + window.sizes[axis]).min(x.shape[axis] + margin) - start.max(-margin)


def _adaptive(combine: str, spatial: int, x: Tensor, out: Result) -> Tensor:
    """The maximum of each cell or, for "add", its mean."""
    axes = range(x.rank - spatial, x.rank)
    if all(same(out.shape[axis], 1) for axis in axes):
        return x.mean(axes) if combine == "add" else x.reduce(combine, axes)
    pairs = [(x.shape[axis], out.shape[axis]) for axis in axes]
    sizes = [a // b for a, b in pairs if isinstance(a, int) and isinstance(b, int) and a % b == 0]
    if len(sizes) < spatial:
        return functools.reduce(lambda x, axis: _uneven(combine, x, axis, out), axes, x)
    if math.prod(sizes) == 1:
        return x
    pooled = _Window.of(spatial, sizes).pool(combine, x, out)
    return pooled / math.prod(sizes) if combine == "add" else pooled


def _uneven(combine: str, x: Tensor, axis: int, out: Result) -> Tensor:
    """Pools one axis into cells of varying length, each read as if it were the longest."""
    old, new = x.shape[axis], out.shape[axis]
    shape = [new, (old + new - 1) // new + 1, *[1] * (x.rank - axis - 1)]
    cell = x.builder.iota([new, 1, *shape[2:]])
    start, end = cell * old / new, ((cell + 1) * old + (new - 1)) / new
    position = start + x.builder.iota(shape, 1)
    values = x.take(axis, position.min(end - 1).reshape(shape[:2]))
    if combine == "add":
        pooled = (position < end).where(values, 0).reduce("add", [axis + 1]) / (end - start)
    else:
        pooled = values.reduce("max", [axis + 1])
    return pooled.reshape([*x.shape[:axis], new, *x.shape[axis + 1 :]])
