"""Softmax and the normalisation layers."""

from collections.abc import Sequence
from typing import Any

import torch

from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Shape, Tensor


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(out: Result, x: Tensor, axis: int, _: object) -> Tensor:
    x = out.cast(x).reshape(x.shape or [1])
    return x.unary("softmax", axes=x.axes(axis)).reshape(out.shape)


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(out: Result, x: Tensor, axis: int, _: object) -> Tensor:
    x, axes = out.cast(x).widen(), x.axes(axis)
    shifted = x - x.reduce("max", axes)
    return out.cast(shifted - shifted.unary("exp").reduce("add", axes).unary("log"))


@lowers(aten.layer_norm.default)
def layer_norm(
    out: Result,
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *_: object,
) -> Tensor:
    return _affine(_normalize("layer_norm", x, range(-len(shape), 0), epsilon), weight, bias)


@lowers(aten.rms_norm.default)
def rms_norm(
    out: Result, x: Tensor, shape: Shape, weight: Tensor | None, epsilon: float | None
) -> Tensor:
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return out.cast(_affine(_normalize("rms_norm", x, range(-len(shape), 0), epsilon), weight))


@lowers(aten.group_norm.default)
def group_norm(
    out: Result,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *_: object,
) -> Tensor:
    grouped = x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    normal = _normalize("layer_norm", grouped, range(2, grouped.rank), epsilon).reshape(x.shape)
    return _channel_affine(normal, weight, bias)


@lowers(aten.batch_norm.default)
def batch_norm(
    out: Result,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
    *_: object,
) -> Tensor:
    if mean is None or variance is None:
        normal = _normalize("layer_norm", x, [0, *range(2, x.rank)], epsilon)
        return _channel_affine(normal, weight, bias)
    if training:
        raise UnsupportedError("batch norm in training mode: call model.eval() first")
    scale = _affine((variance.widen() + epsilon).unary("rsqrt"), weight)
    shift = _affine(-mean.widen(), scale, bias)
    return _channel_affine(x.widen(), scale, shift).to(x.dtype)


# The forms that decomposition leaves. Their other results serve only the backward pass.


@lowers(aten.native_layer_norm.default)
def native_layer_norm(out: Result, *args: Any) -> list[Tensor]:
    return [layer_norm(out, *args)]


@lowers(aten.native_group_norm.default)
def native_group_norm(
    out: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any
) -> list[Tensor]:
    *_, groups, epsilon = args
    return [group_norm(out, x, groups, weight, bias, epsilon)]


@lowers(aten._native_batch_norm_legit_functional.default)
def native_batch_norm(out: Result, *args: Any) -> list[Tensor]:
    return [batch_norm(out, *args)]


@lowers(aten._native_batch_norm_legit_no_training.default)
def native_batch_norm_in_eval(out: Result, *args: Any) -> list[Tensor]:
    return native_batch_norm(out, *args[:5], False, *args[5:])


@lowers(aten._native_batch_norm_legit.no_stats)
def native_batch_norm_without_statistics(out: Result, *args: Any) -> list[Tensor]:
    return native_batch_norm(out, *args[:3], None, None, *args[3:])


def _normalize(op: str, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return x.unary(op, axes=x.axes(axes), epsilon=float(epsilon))


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
    x = x if scale is None else x * scale.to(x.dtype)
    return x if shift is None else x + shift.to(x.dtype)


def _channel_affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    shape = [x.shape[1], *[1] * (x.rank - 2)]
    return _affine(x, scale and scale.reshape(shape), shift and shift.reshape(shape))
