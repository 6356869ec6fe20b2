"""Convolutions, which the IR has with channels last."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch

from cupola.base.formula import Extent
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, concat, per_axis, require_one_dtype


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
    if groups > 1 and not all(isinstance(size, int) for size in weight.shape[:2]):
        raise UnsupportedError("groups with a dynamic number of channels")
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
    if not x.builder.is_counted(x.shape[-1]):
        x = x.respell([*x.shape[:-1], weight.shape[-1] * groups])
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


@dataclass(frozen=True)
class _Phases:
    """Adjacent phases of a transposed convolution's stride, along one axis, that read alike.

    For each, `y[q * stride + phase]` sums `x[q - lag - t * spacing] * w[tap + t * step]` over the
    `taps` values of `t`. `tap` is `first_tap` for the first phase, and one more for each next.
    """

    first: int
    count: int
    taps: int
    first_tap: int
    lag: int
    spacing: int
    step: int

    @staticmethod
    def of(window: int, stride: int, dilation: int) -> list["_Phases"]:
        common, runs = math.gcd(stride, dilation), list[_Phases]()
        for phase in range(stride):
            taps = [tap for tap in range(window) if tap * dilation % stride == phase]
            tap = taps[0] if taps else 0
            spacing = dilation // common if len(taps) > 1 else 1
            lag = tap * dilation // stride
            run = _Phases(phase, 1, len(taps), tap, lag, spacing, stride // common)
            if runs and runs[-1].taps == run.taps and (dilation == 1 or not taps):
                runs[-1] = replace(runs[-1], count=runs[-1].count + 1)
            else:
                runs.append(run)
        return runs

    def filter(self, weight: Tensor, axis: int) -> Tensor:
        """Replaces the window's axis by the taps, in the order of the input, and the phases."""
        whole = weight.pad(axis, -self.first_tap, self.taps * self.step)
        return (
            whole.split_axis(axis, self.taps, self.step).slice(axis + 1, 0, self.count).flip(axis)
        )

    def margin(self, stride: int, crop: int, overhang: int) -> int:
        """The padding that gives every `q` at which one of these phases is in the result."""
        least = -((self.first + self.count - 1 - crop) // stride)
        beyond = (overhang - self.first) // stride
        return max(self.reach - least, beyond - self.lag, 0)

    @property
    def reach(self) -> int:
        """How far before `q` the earliest input is."""
        return self.lag + (self.taps - 1) * self.spacing


def _with_whole_runs(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Stores `x` once with channels that fill runs of 16 bytes, as each convolution would."""
    channels, run = weight.shape[1], 16 // x.dtype.itemsize
    if not isinstance(channels, int) or channels < run or channels % run == 0:
        return x, weight
    zeros = x.builder.literal(0, x.dtype, [*x.shape[:-1], -channels % run])
    x = concat([x.respell([*x.shape[:-1], channels]), zeros], x.rank - 1).unary("copy")
    return x, weight.pad(1, 0, x.shape[-1])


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
    """Ordinary convolutions, with a set of output channels for each phase of the stride.

    No product is spent on the zeros between inputs, and a view interleaves the phases. Phases with
    other taps get another convolution, as a zero tap would spread an infinity or a NaN.
    """
    channels, width, *window = weight.shape
    if not all(isinstance(size, int) for size in window):
        raise UnsupportedError("a transposed convolution with a filter of dynamic size")
    spatial, (batch, *sizes, _) = len(window), x.shape
    weight = weight.reshape([groups, channels // groups, width, *window])
    geometry = list(zip(cast(list[int], window), strides, dilations, strict=True))
    runs = [_Phases.of(*each) for each in geometry]
    if groups == 1 and math.prod(map(len, runs)) > 1:
        x, weight = _with_whole_runs(x, weight)
    # How far the result goes on after the last input's first tap.
    overhangs = [
        (size - 1) * dilation + more - crop
        for (size, _, dilation), more, crop in zip(geometry, extra, padding, strict=True)
    ]
    firsts = [crop // stride for crop, stride in zip(padding, strides, strict=True)]
    counts: list[Extent] = [
        size + overhang // stride - first
        for size, overhang, stride, first in zip(sizes, overhangs, strides, firsts, strict=True)
    ]

    def convolve(chosen: Sequence[_Phases]) -> Tensor:
        """As [batch, q..., groups, phases..., width]."""
        outputs = [groups, *(run.count for run in chosen), width]
        shift = bias and bias.reshape([groups, *[1] * spatial, width]).broadcast(outputs)
        if not all(run.taps for run in chosen):
            return (shift or x.builder.literal(0, x.dtype)).broadcast([batch, *counts, *outputs])
        taps = weight
        for axis, run in enumerate(chosen):
            taps = run.filter(taps, 3 + 2 * axis)
        taps = taps.permute([0, *range(4, taps.rank, 2), 2, *range(3, taps.rank, 2), 1])
        taps = taps.reshape([math.prod(outputs), *taps.shape[len(outputs) :]])
        margins = list(map(_Phases.margin, chosen, strides, padding, overhangs))
        spacings = [run.spacing for run in chosen]
        y = _convolve(x, taps, shift and shift.flatten(), groups, [1] * spatial, margins, spacings)
        for axis, (run, margin) in enumerate(zip(chosen, margins, strict=True)):
            y = y.pad(axis + 1, run.reach - margin - firsts[axis], counts[axis])
        return y.reshape([batch, *counts, *outputs])

    def join(chosen: Sequence[_Phases]) -> Tensor:
        if len(chosen) == spatial:
            return convolve(chosen)
        parts = [join([*chosen, run]) for run in runs[len(chosen)]]
        return concat(parts, spatial + 2 + len(chosen))

    interleaved = itertools.chain(*((1 + axis, spatial + 2 + axis) for axis in range(spatial)))
    # Several parts are stored as one first: interleaving them as they are read is far slower.
    y = join([]).unary("copy").permute([0, *interleaved, spatial + 1, -1])
    y = y.reshape([batch, *(a * b for a, b in zip(counts, strides, strict=True)), groups * width])
    for axis, (stride, crop) in enumerate(zip(strides, padding, strict=True)):
        length = (sizes[axis] - 1) * stride + 1 + overhangs[axis] - crop
        y = y.slice(axis + 1, crop % stride, length)
    return y
