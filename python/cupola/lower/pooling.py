"""Max, average and adaptive pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cupola.base.formula import Extent, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.images import Layout, Taps, resample
from cupola.lower.registry import Lowering, aten, lowers
from cupola.lower.tensor import Operand, Shape, Tensor, per_axis, product, same_shape


@dataclass(frozen=True)
class Window:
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
    ) -> "Window":
        parts = (sizes, strides or sizes, padding, dilations)
        return Window(*(per_axis(part, spatial) for part in parts))

    @staticmethod
    def dividing(old: Shape, new: Shape) -> "Window | None":
        """The window of an adaptive pool, if all its cells are known to be as long."""
        pairs = zip(old, new, strict=True)
        sizes = [
            a // b for a, b in pairs if isinstance(a, int) and isinstance(b, int) and a % b == 0
        ]
        return Window.of(len(old), sizes) if len(sizes) == len(old) else None

    def covers(self, x: Tensor) -> bool:
        """Whether one window is the whole image."""
        return same_shape(self.sizes, x.shape[-len(self.sizes) :]) and not any(self.padding)

    def pool(self, combine: str, x: Tensor, out: Result) -> Tensor:
        """Takes and gives channels first, with or without a batch axis."""
        spatial = len(self.sizes)
        if self == Window.of(spatial, [1]):
            return x
        if self.covers(x):
            return x.reduce(combine, range(x.rank - spatial, x.rank))
        return self.slide(combine, x, out)

    def slide(self, combine: str, x: Tensor, out: Result) -> Tensor:
        """The same, always as the IR's `pool`."""
        spatial = len(self.sizes)
        if not all(isinstance(size, int) for size in (*self.sizes, *self.strides)):
            raise UnsupportedError("a window of dynamic size that is not the whole image")
        layout = Layout.of(x, spatial)
        images = layout.enter(x)
        pooled = images.unary(
            "pool",
            shape=[images.shape[0], *out.shape[-spatial:], images.shape[-1]],
            combine=combine,
            dilations=self.dilations,
            padding=self.padding,
            strides=self.strides,
            window=self.sizes,
        )
        return layout.leave(pooled)


@dataclass(frozen=True)
class Cells:
    """How an adaptive pool divides one axis."""

    old: Extent
    new: Extent

    @property
    def longest(self) -> Extent:
        """No cell is longer."""
        if same(self.old % self.new, 0):
            return self.old // self.new
        return (self.old + 2 * self.new - 2) // self.new

    def bounds(self, cell: Tensor) -> tuple[Tensor, Tensor]:
        return cell * self.old / self.new, ((cell + 1) * self.old + (self.new - 1)) / self.new


def lowers_each_rank(*names: str) -> Callable[[Lowering], Lowering]:
    """Registers a lowering for 1-d to 3-d. It is first given the number of spatial axes."""

    def register(function: Lowering) -> Lowering:
        for name, spatial in itertools.product(names, (1, 2, 3)):
            if op := getattr(aten, name.format(spatial), None):
                lowers(op.default)(functools.partial(function, spatial))
        return function

    return register


@lowers_each_rank("max_pool{}d")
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
    return Window.of(spatial, sizes, strides, padding, dilations).pool("max", x, out)


@lowers_each_rank("avg_pool{}d")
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
    window = Window.of(spatial, sizes, strides, padding)
    if divisor is None and not ceil_mode and (count_padding or not any(window.padding)):
        divisor = product(window.sizes)
    elif divisor is None:
        counts = [_count(window, axis, x, out, count_padding) for axis in range(-spatial, 0)]
        divisor = functools.reduce(Tensor.__mul__, counts)
    return out.cast(window.pool("add", x.widen(), out) / divisor)


@lowers_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
def adaptive_avg_pool(spatial: int, out: Result, x: Tensor, _: object) -> Tensor:
    if any(same(size, 0) for size in out.shape):
        return out.full(0)
    if all(same(size, 1) for size in out.shape[-spatial:]):
        return out.cast(x.mean(range(x.rank - spatial, x.rank)))
    if window := Window.dividing(x.shape[-spatial:], out.shape[-spatial:]):
        return out.cast(window.pool("add", x.widen(), out) / math.prod(window.sizes))
    layout, axes = Layout.of(x, spatial), []
    for axis, cells in enumerate(map(Cells, x.shape[-spatial:], out.shape[-spatial:])):
        start, end = cells.bounds(x.builder.iota([1, cells.new], 1))
        position = start + x.builder.iota([cells.longest, 1])
        weights = 1 / (end - start).to(x.widen().dtype)
        axes.append(Taps((position < end).where(position, -1), weights).along(axis, spatial))
    return layout.leave(resample(layout.enter(x), axes, out.shape[-spatial:]))


def adaptive_max(spatial: int, out: Result, x: Tensor) -> Tensor:
    if all(same(size, 1) for size in out.shape[-spatial:]):
        return x.reduce("max", range(x.rank - spatial, x.rank))
    layout = Layout.of(x, spatial)
    images = layout.enter(x)
    for axis, cells in enumerate(map(Cells, x.shape[-spatial:], out.shape[-spatial:]), 1):
        start, end = cells.bounds(x.builder.iota([cells.new, 1]))
        positions = (start + x.builder.iota([1, cells.longest], 1)).min(end - 1)
        images = images.take(axis, positions).reduce("max", [axis + 1]).squeeze(axis + 1)
    return layout.leave(images)


def _count(window: Window, axis: int, x: Tensor, out: Result, count_padding: bool) -> Tensor:
    """How many positions each window averages along one axis. `axis` counts from the end."""
    padding = window.padding[axis]
    margin = padding if count_padding else 0
    position = x.builder.iota([out.shape[axis], *[1] * (-1 - axis)])
    start = position * window.strides[axis] - padding
    return (start + window.sizes[axis]).min(x.shape[axis] + margin) - start.max(-margin)
