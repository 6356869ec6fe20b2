"""Sliding windows as tensors, and their sum back into an image."""

from collections.abc import Sequence

from cupola.base.formula import Extent
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, per_axis, product


@lowers(aten.unfold.default)
def unfold(out: Result, x: Tensor, axis: int, size: Extent, step: Extent) -> Tensor:
    if not x.rank:
        return x.broadcast(out.shape)
    return _windows(x, x.axis(axis), size, step).move_axis(x.axis(axis) + 1, -1)


@lowers(aten.unfold_backward.default)
def overlap_add(out: Result, x: Tensor, _: object, axis: int, size: Extent, step: Extent) -> Tensor:
    """Each element sums the windows that cover it, as in `istft`. Nothing is scattered."""
    if not isinstance(step, int):
        raise UnsupportedError("a dynamic step")
    if not out.shape:
        return x.reshape([])
    axis %= len(out.shape)
    count, pieces = x.shape[axis], (size + step - 1) // step
    length = count + pieces - 1
    x = x.move_axis(axis, -2).pad(-1, 0, pieces * step).split_axis(-1, pieces, step)
    # With a row for each piece of the windows, shorter rows put each one further on than the last.
    others = x.shape[:-3]
    x = x.transpose(-3, -2).pad(-2, 0, length + 1).reshape([*others, pieces * (length + 1), step])
    x = x.slice(-2, 0, pieces * length).reshape([*others, pieces, length * step])
    x = x.reduce("add", x.axes(-2)).squeeze(-2).pad(-1, 0, out.shape[axis])
    return x.move_axis(-1, axis).broadcast(out.shape)


@lowers(aten.im2col.default)
def im2col(out: Result, x: Tensor, *geometry: Sequence[int]) -> Tensor:
    """Makes [..., C, rows, R, columns, S] of the image, and moves the taps beside the channels."""
    channels = x.rank - 3
    for axis, (size, dilation, padding, stride) in reversed(_each_axis(channels + 1, geometry)):
        x = _windows(
            x.pad(axis, padding, x.shape[axis] + 2 * padding), axis, size, stride, dilation
        )
    return x.permute([*range(channels + 1), -3, -1, -4, -2]).reshape(out.shape)


@lowers(aten.col2im.default)
def col2im(out: Result, x: Tensor, _: object, *geometry: Sequence[int]) -> Tensor:
    """Each pixel sums the windows that cover it, so that nothing is scattered."""
    channels = len(out.shape) - 3
    counts, window, position, covers = [], [], [], []
    shape = [*out.shape, 1, 1]
    for axis, (size, dilation, padding, stride) in _each_axis(channels + 1, geometry):
        reach = (size - 1) * dilation + 1
        counts.append((out.shape[axis] + 2 * padding - reach) // stride + 1)
        shape[axis + 2] = (reach + stride - 1) // stride
        pixel = x.builder.iota(shape, axis) + padding
        which = pixel / stride - x.builder.iota(shape, axis + 2)
        offset = pixel - which * stride
        on_tap = (offset < reach) & offset.rem(dilation).eq(0)
        covers.append((which >= 0) & (which < counts[-1]) & on_tap)
        window.append(which.clamp(0, counts[-1] - 1))
        position.append((offset / dilation).min(size - 1))
    x = x.reshape([*out.shape[:-2], *per_axis(geometry[0], 2), *counts])
    outer = [x.builder.iota(shape, axis) for axis in range(channels + 1)]
    terms = (covers[0] & covers[1]).where(x.gather([*outer, *position, *window], shape), 0)
    return terms.reduce("add", terms.axes([-2, -1])).reshape(out.shape)


def _each_axis(first: int, geometry: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """The two axes of an image, each with its window size, dilation, padding and stride."""
    return list(enumerate(zip(*(per_axis(part, 2) for part in geometry), strict=True), first))


def _windows(x: Tensor, axis: int, size: Extent, stride: Extent, dilation: int = 1) -> Tensor:
    """Replaces an axis by two: which window, and where in it."""
    if not isinstance(stride, int):
        raise UnsupportedError("a dynamic step")
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = (length - (size - 1) * dilation - 1) // stride + 1
    windows = x.reshape([product(before), length, product(after)]).unary(
        "unfold",
        shape=[product(before), count, size, product(after)],
        dilations=[dilation],
        strides=[stride],
    )
    return windows.reshape([*before, count, size, *after])
