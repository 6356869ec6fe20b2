"""Arithmetic, comparison, logic and casts."""

import math
import operator
from collections.abc import Callable

import torch

from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers, prims
from cupola.lower.tensor import Operand, Scalar, Tensor


def _lower_float_function(name: str) -> None:
    lowers(getattr(aten, name).default)(lambda out, x: out.cast(x).unary(name))


def _lower_rounding(name: str) -> None:
    lowers(getattr(aten, name).default)(
        lambda out, x: x.unary(name) if x.dtype.is_floating_point else x
    )


def _lower_operator(name: str, function: Callable[[Tensor, Operand], Tensor]) -> None:
    op = getattr(aten, name)
    lowers(op.Tensor, op.Scalar)(lambda out, a, b: function(a, b))


def _lower_shift(side: str) -> None:
    named, special = getattr(aten, f"bitwise_{side}_shift"), getattr(aten, f"__{side[0]}shift__")
    lowers(named.Tensor, named.Tensor_Scalar, named.Scalar_Tensor, special.Tensor, special.Scalar)(
        lambda out, a, b: out.builder.add(f"shift_{side}", [out.full(a), out.full(b)])
    )


def _lower_logical(name: str, function: Callable[[Tensor, Operand], Tensor]) -> None:
    lowers(getattr(aten, name).default)(
        lambda out, a, b: function(a.to(torch.bool), b.to(torch.bool))
    )


for _name in (
    *("sqrt", "rsqrt", "exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "erf", "erfc"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _lower_float_function(_name)
for _name in ("floor", "ceil", "round", "trunc"):
    _lower_rounding(_name)
for _name in ("lt", "le", "gt", "ge"):
    _lower_operator(_name, getattr(operator, _name))
_lower_operator("eq", Tensor.eq)
_lower_operator("ne", Tensor.ne)
for _name, _function in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    _lower_operator(f"bitwise_{_name}", _function)
    _lower_operator(f"__{_name}__", _function)
    _lower_logical(f"logical_{_name}", _function)
    lowers(getattr(aten, f"bitwise_{_name}").Scalar_Tensor)(
        lambda out, a, b, function=_function: function(b, a)
    )
_lower_shift("left")
_lower_shift("right")


@lowers(aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other, aten._to_copy.default)
@lowers(aten.type_as.default, prims.convert_element_type.default)
def cast(out: Result, x: Tensor, *_: object, **__: object) -> Tensor:
    return out.cast(x)


@lowers(aten.neg.default)
def neg(out: Result, x: Tensor) -> Tensor:
    return -x


@lowers(aten.abs.default)
def absolute(out: Result, x: Tensor) -> Tensor:
    return x.unary("abs")


@lowers(aten.sign.default)
def sign(out: Result, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else out.cast(x > 0) - out.cast(x < 0)


@lowers(aten.reciprocal.default)
def reciprocal(out: Result, x: Tensor) -> Tensor:
    return 1 / out.cast(x)


@lowers(aten.round.decimals)
def round_to(out: Result, x: Tensor, *, decimals: int) -> Tensor:
    if not x.dtype.is_floating_point:
        return x
    x, scale = x.widen(), 10.0 ** abs(decimals)
    if decimals < 0:
        return out.cast((x / scale).unary("round") * scale)
    return out.cast((x * scale).unary("round") / scale)


@lowers(aten.atan2.default)
def atan2(out: Result, y: Tensor, x: Tensor) -> Tensor:
    return y.binary("atan2", out.cast(y), out.cast(x))


@lowers(aten.hypot.default)
def hypot(out: Result, a: Tensor, b: Tensor) -> Tensor:
    """Scaled by the larger side, whose square might overflow."""
    a, b = (out.cast(x).widen().unary("abs") for x in (a, b))
    ratio = a.eq(b).where(1, a.min(b) / a.max(b))
    length = a.max(b) * (ratio * ratio + 1).unary("sqrt")
    return out.cast((a.eq(math.inf) | b.eq(math.inf)).where(math.inf, length))


@lowers(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(out: Result, x: Tensor, sign: Operand) -> Tensor:
    return x.binary("copysign", out.cast(x), out.cast(sign))


@lowers(aten.signbit.default)
def signbit(out: Result, x: Tensor) -> Tensor:
    return x.binary("copysign", 1, x) < 0 if x.dtype.is_floating_point else x < 0


@lowers(aten.isnan.default)
def isnan(out: Result, x: Tensor) -> Tensor:
    return x.ne(x)


@lowers(aten.isinf.default)
def isinf(out: Result, x: Tensor) -> Tensor:
    return x.unary("abs").eq(math.inf) if x.dtype.is_floating_point else out.full(False)


@lowers(aten.bitwise_not.default, aten.logical_not.default)
def invert(out: Result, x: Tensor) -> Tensor:
    return ~out.cast(x)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(out: Result, a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return out.cast(a) + _scaled(out, b, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(out: Result, a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return out.cast(a) - _scaled(out, b, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(out: Result, a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return sub(out, b, a, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(out: Result, a: Operand, b: Operand) -> Tensor:
    a, b = _factors(out, a, b)
    return out.cast(a * b)


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(out: Result, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(out, a, b)
    a, b = _factors(out, a, b)
    quotient = out.cast(a / b)
    return quotient.unary("trunc") if rounding_mode and out.dtype.is_floating_point else quotient


@lowers(prims.div.default)
def truncating_div(out: Result, a: Operand, b: Operand) -> Tensor:
    return div(out, a, b)


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(out: Result, a: Operand, b: Operand) -> Tensor:
    a, b = out.cast(a), out.cast(b)
    if out.dtype == torch.uint8:
        return a / b
    if not out.dtype.is_floating_point:
        return a / b - out.cast(_rounded_up(a.rem(b), b))
    # As Python does it: floor(a / b) is one too many where the quotient rounds up to an integer.
    a, b = a.widen(), b.widen()
    rest = a.rem(b)
    quotient = (a - rest) / b - _rounded_up(rest, b).to(a.dtype)
    return out.cast(b.eq(0).where(a / b, quotient.unary("round")))


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(out: Result, a: Operand, b: Operand) -> Tensor:
    return out.cast(a).rem(b)


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(out: Result, a: Operand, b: Operand) -> Tensor:
    a, b = out.full(a), out.full(b)
    rest = a.rem(b)
    return rest if out.dtype == torch.uint8 else _rounded_up(rest, b).where(rest + b, rest)


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(out: Result, base: Operand, exponent: Operand) -> Tensor:
    x = out.cast(base)
    is_float = out.dtype.is_floating_point
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3) or (exponent >= 0 and not is_float):
            return _integer_power(x, int(exponent)) if exponent else out.full(1)
        if is_float and exponent in (0.5, -0.5):
            return x.unary("sqrt" if exponent > 0 else "rsqrt")
    if out.dtype == torch.bool:
        raise UnsupportedError("a power of booleans")
    if not is_float:
        return _power_by_squaring(x, out.cast(exponent))
    return x.binary("pow", x, out.cast(exponent))


@lowers(aten.square.default)
def square(out: Result, x: Tensor) -> Tensor:
    return power(out, x, 2)


@lowers(aten.minimum.default, aten.min.other, aten.clamp_max.default, aten.clamp_max.Tensor)
def minimum(out: Result, a: Tensor, b: Operand) -> Tensor:
    return out.cast(a).min(b)


@lowers(aten.maximum.default, aten.max.other, aten.clamp_min.default, aten.clamp_min.Tensor)
def maximum(out: Result, a: Tensor, b: Operand) -> Tensor:
    return out.cast(a).max(b)


@lowers(aten.fmin.default)
def fmin(out: Result, a: Tensor, b: Tensor) -> Tensor:
    return (b.ne(b) | (a <= b)).where(out.cast(a), out.cast(b))


@lowers(aten.fmax.default)
def fmax(out: Result, a: Tensor, b: Tensor) -> Tensor:
    return (b.ne(b) | (a >= b)).where(out.cast(a), out.cast(b))


@lowers(aten.clamp.default, aten.clamp.Tensor)
def clamp(out: Result, x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = out.cast(x) if low is None else maximum(out, x, low)
    return x if high is None else x.min(high)


@lowers(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(out: Result, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return condition.to(torch.bool).where(out.full(a), out.full(b))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(out: Result, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(out, mask, value, x)


def _scaled(out: Result, x: Operand, alpha: Scalar) -> Operand:
    if isinstance(alpha, int | float) and alpha == 1:
        return out.cast(x) if isinstance(x, Tensor) else x
    return out.cast(x) * alpha


def _factors(out: Result, a: Operand, b: Operand) -> tuple[Tensor, Operand]:
    """The operands of a product or a quotient, in the dtype to compute it in.

    Eager does not round a scalar to a 16-bit float, which a size or a scale might overflow.
    """
    is_half = out.dtype in (torch.float16, torch.bfloat16)
    if isinstance(b, int | float):
        return out.cast(a), b
    if isinstance(b, Tensor) and (b.rank or b.dtype == out.dtype or not is_half):
        return out.cast(a), out.cast(b)
    if not is_half:
        return out.cast(a), b
    return out.cast(a).widen(), b.to(torch.float32) if isinstance(b, Tensor) else b


def _rounded_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether the division that left `rest` was truncated upwards."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _integer_power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _power_by_squaring(x: Tensor, exponent: Tensor) -> Tensor:
    """Of integers, which wrap. Under a negative exponent only 1 and -1 do not give 0."""
    result, square = x.builder.literal(1, x.dtype), x
    for bit in range(torch.iinfo(x.dtype).max.bit_length()):
        result = (exponent & 2**bit).ne(0).where(result * square, result)
        square = square * square
    return ((exponent < 0) & x.unary("abs").ne(1)).where(0, result)
