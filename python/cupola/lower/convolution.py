"""Convolutions, which the IR has with channels last."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, per_axis, require_one_dtype


@lowers(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def conv(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    return convolution(out, x, weight, bias, strides, padding, dilations, False, [0], groups)


@lowers(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    extra: Sequence[int],
    groups: int,
    dilations: Sequence[int],
) -> Tensor:
    return convolution(out, x, weight, bias, strides, padding, dilations, True, extra, groups)


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
    *_: object,
) -> Tensor:
    require_one_dtype(x, weight, bias)
    if not x.dtype.is_floating_point:
        raise UnsupportedError("a convolution of integers")
    if not isinstance(groups, int):
        raise UnsupportedError("a dynamic number of groups")
    geometry = [per_axis(part, weight.rank - 2) for part in (strides, padding, dilations, extra)]
    if not all(isinstance(size, int) for size in itertools.chain(*geometry)):
        raise UnsupportedError("a dynamic stride, padding or dilation")
    image = (x if x.rank == weight.rank else x.unsqueeze(0)).move_axis(1, -1)
    if transposed:
        result = _transposed(image, weight, bias, groups, *geometry)
    else:
        result = _convolve(image, weight.move_axis(1, -1), bias, groups, *geometry[:3])
    return result.move_axis(-1, 1) if x.rank == weight.rank else result.move_axis(-1, 1).squeeze(0)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    result = x.builder.add(
        "convolution",
        [x, weight],
        dilations=dilations,
        groups=groups,
        padding=padding,
        strides=strides,
        tf32=int(x.dtype == torch.float32 and x.builder.tf32.convolution),
    )
    return result if bias is None else result + bias


def _transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    extra: Sequence[int],
) -> Tensor:
    """One ordinary convolution, with a set of output channels for each phase of the stride.

    Along an axis, `y[q * stride + phase]` sums `x[q - t] * w[t * stride + phase]` over `t`.
    So no product is spent on the zeros between inputs, and a view interleaves the phases.
    """
    channels, width, *window = weight.shape
    if not all(isinstance(size, int) for size in window):
        raise UnsupportedError("a transposed convolution with a filter of dynamic size")
    spatial = len(window)
    weight = weight.reshape([groups, channels // groups, width, *window])
    margins, spacings, starts, lengths = [], [], [], []
    for axis, (stride, crop, dilation) in enumerate(zip(strides, padding, dilations, strict=True)):
        at = 3 + 2 * axis  # Becomes two axes: the tap and the phase.
        reach: Any = (window[axis] - 1) * dilation + 1
        taps = math.ceil(reach / stride)
        if stride > 1:
            weight = weight.dilate(at, dilation).pad(at, 0, taps * stride)
        weight = weight.split_axis(at, weight.shape[at] // stride, stride).flip(at)
        overhang = reach - 1 + extra[axis] - crop
        margins.append(max(taps - 1 - crop // stride, overhang // stride, 0))
        spacings.append(1 if stride > 1 else dilation)
        starts.append(crop - (taps - 1 - margins[-1]) * stride)
        lengths.append((x.shape[axis + 1] - 1) * stride + 1 - crop + overhang)

    weight = weight.permute([0, *range(4, weight.rank, 2), 2, *range(3, weight.rank, 2), 1])
    outputs = [groups, *strides, width]
    weight = weight.reshape([math.prod(outputs), *weight.shape[len(outputs) :]])
    if bias is not None:
        bias = bias.reshape([groups, *[1] * spatial, width]).broadcast(outputs)
        bias = bias.reshape(weight.shape[:1])
    y = _convolve(x, weight, bias, groups, [1] * spatial, margins, spacings)

    batch, *sizes, _ = y.shape
    interleaved = itertools.chain(*((1 + axis, spatial + 2 + axis) for axis in range(spatial)))
    y = y.reshape([batch, *sizes, *outputs]).permute([0, *interleaved, spatial + 1, -1])
    y = y.reshape([batch, *(a * b for a, b in zip(sizes, strides, strict=True)), groups * width])
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True), 1):
        y = y.slice(axis, start, length)
    return y
