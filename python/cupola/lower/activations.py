"""Activation functions, and dropout."""

import math

from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor


@lowers(aten.relu.default)
def relu(out: Result, x: Tensor) -> Tensor:
    return x.max(0)


@lowers(aten.hardtanh.default, aten.relu6.default)
def hardtanh(out: Result, x: Tensor, low: float = 0, high: float = 6) -> Tensor:
    if not x.dtype.is_floating_point:
        low, high = int(low), int(high)
    return x.max(low).min(high)


@lowers(aten.leaky_relu.default)
def leaky_relu(out: Result, x: Tensor, slope: float) -> Tensor:
    return (x > 0).where(x, x * slope)


@lowers(aten.rrelu.default)
def rrelu(out: Result, x: Tensor, low: float, high: float, train: bool, _: object) -> Tensor:
    if train:
        raise UnsupportedError("random slopes in training mode: call model.eval() first")
    return leaky_relu(out, x, (low + high) / 2)


@lowers(aten.elu.default)
def elu(out: Result, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return (x > 0).where(x * scale, (x * input_scale).unary("expm1") * (alpha * scale))


@lowers(aten.gelu.default)
def gelu(out: Result, x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "none":
        return x.unary("gelu")
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel where u is negative.
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).unary("sigmoid")


@lowers(aten.silu.default)
def silu(out: Result, x: Tensor) -> Tensor:
    return x * x.unary("sigmoid")


@lowers(aten.hardsigmoid.default)
def hardsigmoid(out: Result, x: Tensor) -> Tensor:
    return (x + 3).max(0).min(6) / 6


@lowers(aten.hardswish.default)
def hardswish(out: Result, x: Tensor) -> Tensor:
    return x * hardsigmoid(out, x)


@lowers(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
def dropout(out: Result, x: Tensor, probability: float, train: bool | None) -> Tensor:
    if probability and train is not False:
        raise UnsupportedError("dropout in training mode: call model.eval() first")
    return x


@lowers(aten.native_dropout.default)
def native_dropout(out: Result, x: Tensor, probability: float, train: bool | None) -> list[Tensor]:
    return [dropout(out, x, probability, train)]
