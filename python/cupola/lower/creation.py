"""Ops that make a tensor out of numbers."""

import torch

from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Operand, Scalar, Tensor


@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
@lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@lowers(aten.empty_strided.default, aten.empty_permuted.default, aten.new_empty_strided.default)
def zeros(out: Result, *_: object, **__: object) -> Tensor:
    return out.full(0)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(out: Result, *_: object, **__: object) -> Tensor:
    return out.full(1)


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default)
@lowers(aten.scalar_tensor.default, aten.fill.Scalar, aten.fill.Tensor)
def full(out: Result, *args: Operand, **_: object) -> Tensor:
    return out.full(args[-1])


@lowers(aten.copy.default)
def copy(out: Result, destination: Tensor, source: Operand, non_blocking: bool) -> Tensor:
    return out.full(source)


@lowers(aten.arange.default)
def arange_from_zero(out: Result, end: Scalar, **_: object) -> Tensor:
    return out.cast(out.builder.iota(out.shape))


@lowers(aten.arange.start, aten.arange.start_step)
def arange(out: Result, start: Scalar, end: Scalar, step: Scalar = 1, **_: object) -> Tensor:
    position = out.builder.iota(out.shape)
    if not out.dtype.is_floating_point:
        start, step = (int(each) if isinstance(each, float) else each for each in (start, step))
    elif isinstance(start, float) or isinstance(step, float):
        position = position.to(torch.float64)
    return out.cast(position * step + start)
