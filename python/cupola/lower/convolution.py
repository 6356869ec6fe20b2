"""Convolutions, which the IR has with channels last."""

from collections.abc import Sequence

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
    require_one_dtype(x, weight, bias)
    if not x.dtype.is_floating_point:
        raise UnsupportedError("a convolution of integers")
    if not isinstance(groups, int):
        raise UnsupportedError("a dynamic number of groups")
    spatial = weight.rank - 2
    batched = x if x.rank == weight.rank else x.unsqueeze(0)
    result = out.builder.add(
        "convolution",
        [batched.move_axis(1, -1), weight.move_axis(1, -1)],
        dilations=per_axis(dilations, spatial),
        groups=groups,
        padding=per_axis(padding, spatial),
        strides=per_axis(strides, spatial),
        tf32=int(x.dtype == torch.float32 and out.builder.tf32.convolution),
    )
    result = (result if bias is None else result + bias).move_axis(-1, 1)
    return result if batched is x else result.reshape(result.shape[1:])


@lowers(aten.convolution.default)
def convolution(
    out: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        raise UnsupportedError("a transposed convolution")
    return conv(out, x, weight, bias, strides, padding, dilations, groups)
