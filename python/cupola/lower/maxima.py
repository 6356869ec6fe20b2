"""Max pools that say where each maximum lies, and `max_unpool`, which puts it back there."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from cupola._core import Size
from cupola.base.formula import same
from cupola.lower.builder import Result
from cupola.lower.images import Layout
from cupola.lower.pooling import Cells, Window, adaptive_max, lowers_each_rank
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Operand, Shape, Tensor, product, same_shape


@lowers_each_rank("max_pool{}d_with_indices")
def max_pool_with_indices(spatial: int, out: Result, x: Tensor, *args: Any) -> list[Tensor]:
    return _in_windows(Window.of(spatial, *args[:4]), out, x)


@lowers_each_rank("adaptive_max_pool{}d")
def adaptive_max_pool(spatial: int, out: Result, x: Tensor, _: object) -> list[Tensor]:
    if any(same(size, 0) for size in out.shape):
        return [out.full(0), x.builder.literal(0, torch.int64, out.shape)]
    if window := Window.dividing(x.shape[-spatial:], out.shape[-spatial:]):
        return _in_windows(window, out, x)
    return [adaptive_max(spatial, out, x), _in_cells(spatial, out, x)]


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(out: Result, x: Tensor, index: Tensor, size: Shape, *_: object) -> Tensor:
    window, pooled_size = x.builder.tilings.get(index.value, (None, ()))
    if same_shape(pooled_size, size) and same_shape(x.shape, index.shape):
        return _spread(x, index, window, size)
    outer = x.shape[: -len(size)]
    flat = [*outer, product(x.shape[-len(size) :])]
    zeros = x.builder.literal(0, x.dtype, [*outer, product(size)])
    return zeros.scatter(index.reshape(flat).along(-1), x.reshape(flat)).reshape(out.shape)


def _in_windows(window: Window, out: Result, x: Tensor) -> list[Tensor]:
    spatial = len(window.sizes)
    if window.covers(x):
        return [window.pool("max", x, out), _in_cells(spatial, out, x)]
    best, indices = (window.slide(combine, x, out) for combine in ("max", "argmax"))
    if window.sizes == window.strides and set(window.dilations) == {1}:
        x.builder.tilings[indices.value] = (window, x.shape[-spatial:])
    return [best, indices]


def _in_cells(spatial: int, out: Result, x: Tensor) -> Tensor:
    """Where in the flat image each cell's maximum is: the first of equals, or the last NaN."""
    layout, iota = Layout.of(x, spatial), x.builder.iota
    images, pixels = layout.enter(x), out.shape[-spatial:]
    cells = list(map(Cells, x.shape[-spatial:], pixels))
    shape = [images.shape[0], *pixels, *(each.longest for each in cells), images.shape[-1]]
    taps, positions = range(spatial + 1, 2 * spatial + 1), []
    for axis, each in zip(taps, cells, strict=True):
        start, end = each.bounds(iota(shape, axis - spatial))
        whole = same(each.new, 1)
        positions.append(iota(shape, axis) if whole else (start + iota(shape, axis)).min(end - 1))
    values = images.gather([iota(shape, 0), *positions, iota(shape, -1)], shape)
    flat, none = _flatten(positions, x.shape[-spatial:]), product(x.shape[-spatial:])
    # NaNs are ranked below the maxima, and backwards, so that one minimum decides.
    rank = values.ne(values).where(~flat, values.eq(values.reduce("max", taps)).where(flat, none))
    least = rank.reduce("min", taps).reshape([*shape[: spatial + 1], shape[-1]])
    return layout.leave((least < 0).where(~least, least))


def _spread(x: Tensor, index: Tensor, window: Window, size: Shape) -> Tensor:
    """If windows tile the image, each pixel can ask whether it held its window's maximum."""
    layout = Layout.of(x, len(size))
    # The low bits tell a window's pixels apart, and are less to store.
    reach = _flatten([each - 1 for each in window.sizes], size)
    dtype = torch.int16 if Size.is_less(reach, 2**16) else torch.int64
    x, index = layout.enter(x), layout.enter(index.to(dtype))
    images, *pixels, channels = x.shape

    def tiled(sizes: Shape) -> Shape:
        return [images, *itertools.chain(*zip(pixels, sizes, strict=True)), channels]

    shape, each = tiled(window.sizes), tiled([1] * len(size))
    own = [
        x.builder.iota(shape, 1 + 2 * i) * taps + x.builder.iota(shape, 2 + 2 * i) - padding
        for i, (taps, padding) in enumerate(zip(window.sizes, window.padding, strict=True))
    ]
    x = index.reshape(each).eq(_flatten(own, size).to(dtype)).where(x.reshape(each), 0)
    x = x.reshape([images, *(a * b for a, b in zip(pixels, window.sizes, strict=True)), channels])
    for axis, (padding, length) in enumerate(zip(window.padding, size, strict=True), 1):
        x = x.pad(axis, -padding, length)
    return layout.leave(x)


def _flatten(coordinates: Sequence[Operand], sizes: Shape) -> Any:
    flat: Any = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + coordinate
    return flat
