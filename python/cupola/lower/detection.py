"""torchvision's ops for detectors."""

import torch

from cupola.base.formula import Extent
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.images import Taps, resample
from cupola.lower.matmul import contract
from cupola.lower.registry import lowers_named
from cupola.lower.selection import true_positions
from cupola.lower.tensor import Tensor, concat, replaced, require_one_dtype


@lowers_named("torchvision.nms.default")
def nms(out: Result, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    classes = out.builder.literal(0, torch.int64, scores.shape)
    return batched_nms(out, boxes, scores, classes, threshold)


@lowers_named("cupola.batched_nms.default")
def batched_nms(
    out: Result, boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float
) -> Tensor:
    if not (boxes.dtype.is_floating_point and isinstance(threshold, int | float)):
        raise UnsupportedError("boxes of integers, or a threshold that varies")
    builder, (size,) = out.builder, scores.shape
    order = scores.unary("sort", descending=1)
    # Classes often come as floats, in a column beside the boxes.
    ranked = [boxes.reshape([size, 4]).widen(), classes.reshape([size]).to(torch.int64)]
    operands = [*(x.take(0, order) for x in ranked), builder.literal(size, torch.int64)]
    keep = builder.add("nms", operands, threshold=float(threshold))
    return order.take(0, true_positions(keep))


@lowers_named("torchvision.roi_align.default")
def roi_align(
    out: Result,
    x: Tensor,
    regions: Tensor,
    scale: float,
    rows: Extent,
    columns: Extent,
    samples: int,
    is_aligned: bool,
) -> Tensor:
    """A region is its image's index, and then its left, top, right and bottom."""
    require_one_dtype(x, regions)
    builder, regions, count = out.builder, regions.widen(), regions.shape[0]
    image = regions.slice(1, 0, 1).to(torch.int64)
    # The gather reports an image that is not there, and then gives NaN.
    zero = builder.literal(0, regions.dtype, x.shape[:1]).take(0, image)
    left, top, right, bottom = (
        regions.slice(1, column, 1) * scale - (0.5 if is_aligned else 0) for column in range(1, 5)
    )
    height, width = bottom - top, right - left
    if not is_aligned:
        height, width = height.max(1), width.max(1)
    grids = concat([top + zero, left, height / rows, width / columns], 1)
    operands = [x.move_axis(1, -1), image.reshape([count]), grids]
    shape = [count, rows, columns, x.shape[1]]
    pooled = builder.add("roi_align", operands, x.dtype, shape, samples=max(samples, 0))
    return pooled.move_axis(-1, 1)


@lowers_named("torchvision.deform_conv2d.default")
def deform_conv2d(
    out: Result,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    *numbers: int,
) -> Tensor:
    """Samples what each tap of the filter meets, and multiplies that by the filter.

    Each part of the channels has offsets of its own, so it is sampled as an image of its own.
    """
    require_one_dtype(x, weight, offsets)
    strides, padding, dilations = numbers[0:2], numbers[2:4], numbers[4:6]
    groups, parts, has_mask = numbers[6:]
    builder, (batch, filters, *size), (_, depth, *taps) = out.builder, out.shape, weight.shape
    images, pixels, window = batch * parts, size[0] * size[1], taps[0] * taps[1]

    def by_tap(y: Tensor, each: int) -> Tensor:
        """As [images, each, rows, columns, taps down, taps across]."""
        return y.widen().reshape([images, *taps, each, *size]).permute([0, 3, 4, 5, 1, 2])

    points = []
    for axis in range(2):
        offset = by_tap(offsets, 2).slice(1, axis, 1)
        start = builder.iota(offset.shape, 2 + axis) * strides[axis] - padding[axis]
        tap = start + builder.iota(offset.shape, 4 + axis) * dilations[axis]
        points.append((tap.to(offset.dtype) + offset).reshape([images, 1, pixels, window]))
    factor = by_tap(mask, 1).reshape(points[0].shape) if has_mask else 1
    axes = [_bilinear(points[0], x.shape[2], factor), _bilinear(points[1], x.shape[3], 1)]
    channels = x.shape[1] // parts
    source = x.reshape([images, channels, *x.shape[2:]]).move_axis(1, -1)
    samples = resample(source, axes, [pixels, window])
    samples = samples.reshape([batch, parts, pixels, window, channels]).move_axis(1, 3)

    pixels *= batch
    samples = samples.reshape([pixels, window, groups, depth]).move_axis(2, 0)
    matrices = weight.reshape([groups, filters // groups, depth, window]).transpose()
    batched = [groups] if groups > 1 else []
    result = contract(
        samples.reshape([*batched, pixels, window * depth]),
        matrices.reshape([*batched, filters // groups, window * depth]),
    )
    result = result.reshape([groups, pixels, filters // groups]).move_axis(0, 1)
    return (result.reshape([batch, *size, filters]) + out.cast(bias)).move_axis(-1, 1)


def _bilinear(point: Tensor, size: Extent, factor: Tensor | int) -> Taps:
    """The two taps around each point. A NaN has none, as in eager on the CPU."""
    point = point.clamp(-2, size + 1)  # Infinities have no fraction.
    side = point.builder.iota(replaced(point.shape, 1, 2), 1).to(point.dtype)
    tap = point.unary("floor") + side
    weights = (1 - (tap - point).unary("abs")) * factor
    return Taps((tap >= -2).where(tap, -1), weights)
