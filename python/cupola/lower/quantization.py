"""Quantising and dequantising, in each toolkit's own arithmetic, and products of integers.

The core finds that arithmetic again, so torchao's ops need nothing here: they decompose into it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from cupola.base.float8 import FLOAT8
from cupola.base.formula import same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.matmul import contract
from cupola.lower.registry import aten, lowers, lowers_named
from cupola.lower.tensor import Operand, Tensor, promote, replaced

_BYTES = (torch.int8, torch.uint8)
_LEAST_AMAX = 2.0**-24  # Up to here, ModelOpt gives zeros.
_GREATEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
_LEAST_FP8_AMAX = _GREATEST_FP8 / torch.finfo(torch.float32).max  # Up to here, it counts as 1.


def _decomposed(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed.{name}.{each}" for each in overloads or ["default"]]


@lowers(aten._int_mm.default)
def int_mm(out: Result, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in _BYTES or b.dtype != torch.int8:
        raise UnsupportedError("a product of other integers than eight bits by signed ones")
    return out.builder.add("matmul", [a, b.transpose().reshape([b.shape[1], a.shape[1]])], tf32=0)


@lowers(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(out: Result, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return contract(x, out.cast(weight) * out.cast(scales).unsqueeze(1))


@lowers_named(*_decomposed("quantize_per_tensor", "default", "tensor", "tensor2"))
def quantize_per_tensor(
    out: Result, x: Tensor, scale: Operand, zero: Operand, low: Operand, high: Operand, _: object
) -> Tensor:
    x = x.widen()
    inverse = _number(_reciprocal(scale), x.dtype)
    zero, low, high = (_number(each, x.dtype) for each in (zero, low, high))
    return out.cast(_rounded(x * inverse, zero, low, high))


@lowers_named(*_decomposed("dequantize_per_tensor", "default", "tensor", "tensor2"))
def dequantize_per_tensor(
    out: Result, q: Tensor, scale: Operand, zero: Operand, *_: object, out_dtype: object
) -> Tensor:
    wide = torch.promote_types(out.dtype, torch.float32)
    return out.cast((q.to(wide) - _number(zero, wide)) * _number(scale, wide))


@lowers_named(*_decomposed("quantize_per_channel"))
def quantize_per_channel(
    out: Result, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, _: object
) -> Tensor:
    scaled = x.widen() * (1 / _along(scales, x, axis))
    return out.cast(_rounded(scaled, _along(zeros, x, axis), low, high))


@lowers_named(*_decomposed("dequantize_per_channel"))
def dequantize_per_channel(
    out: Result,
    q: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    axis: int,
    *_: object,
    out_dtype: object,
) -> Tensor:
    return out.cast(_dequantized(q, _along(scales, q, axis), zeros and _along(zeros, q, axis)))


@lowers_named(*_decomposed("quantize_per_token"))
def quantize_per_token(
    out: Result, x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, _: object
) -> Tensor:
    return out.cast((x * (1 / scales) + zeros).unary("round").clamp(low, high))


@lowers_named(*_decomposed("dequantize_per_token"))
def dequantize_per_token(
    out: Result, q: Tensor, scales: Tensor, zeros: Tensor, *_: object
) -> Tensor:
    return out.cast(_dequantized(q, scales, zeros))


@lowers_named(*_decomposed("quantize_per_channel_group"))
def quantize_per_channel_group(
    out: Result, x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, *_: object
) -> Tensor:
    return quantize_per_token(out, x, _by_group(scales, x), _by_group(zeros, x), low, high, None)


@lowers_named(*_decomposed("dequantize_per_channel_group"))
def dequantize_per_channel_group(
    out: Result, q: Tensor, scales: Tensor, zeros: Tensor | None, *_: object
) -> Tensor:
    return out.cast(_dequantized(q, _by_group(scales, q), zeros and _by_group(zeros, q)))


@lowers_named(*_decomposed("choose_qparams", "tensor"))
def choose_qparams(
    out: Result, x: Tensor, low: int, high: int, least: float, _: object
) -> Sequence[Tensor]:
    below, above = _extremes(x.flatten())
    scale = ((above - below) / (high - low)).widen().max(least)
    zero = (low - (below / scale).unary("round")).clamp(low, high)
    return scale.to(torch.float64), zero.to(torch.int64)


@lowers_named(*_decomposed("choose_qparams_symmetric", "tensor"))
def choose_qparams_symmetric(
    out: Result, x: Tensor, low: int, high: int, least: float, dtype: torch.dtype
) -> Sequence[Tensor]:
    below, above = _extremes(x.flatten())
    scale = (above.max(-below) / ((high - low) / 2)).widen().max(least)
    zero = out.builder.literal(128 if dtype == torch.uint8 else 0, torch.int64, [1])
    return scale.to(torch.float64), zero


@lowers_named(*_decomposed("choose_qparams_per_token_asymmetric"))
def choose_qparams_per_token_asymmetric(out: Result, x: Tensor, _: object) -> Sequence[Tensor]:
    below, above = _extremes(x)
    scale = ((above - below) / 255).max(torch.finfo(torch.float32).eps)
    below, above = below / scale, above / scale
    zero = ((below - 128) + (above + 127) > 0).where(-128 - below, 127 - above)
    return scale.to(torch.float64), zero.clamp(-128, 127).unary("round").to(torch.int64)


@lowers(
    aten.fake_quantize_per_tensor_affine.default,
    aten.fake_quantize_per_tensor_affine.tensor_qparams,
)
def fake_quantize_per_tensor(
    out: Result, x: Tensor, scale: Operand, zero: Operand, low: int, high: int
) -> Tensor:
    if not isinstance(scale, Tensor):
        scale = torch.tensor(scale, dtype=torch.float32, device="cpu").item()
    scale, zero = _number(scale, torch.float32), _number(zero, torch.float32)
    return _fake_quantized(x, scale, zero, low, high)


@lowers(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_per_channel(
    out: Result, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int
) -> Tensor:
    if zeros.dtype.is_floating_point:
        raise UnsupportedError("zero points that are not integers")
    return _fake_quantized(x, _along(scales, x, axis), _along(zeros, x, axis), low, high)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize_per_tensor_cachemask(out: Result, *arguments: Any) -> Sequence[Tensor]:
    return [fake_quantize_per_tensor(out, *arguments)]


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_quantize_if_enabled(
    out: Result, x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int
) -> Sequence[Tensor]:
    quantized = fake_quantize_per_tensor(out, x, scale, zero, low, high)
    return [(enabled.reshape([]) >= 1).where(quantized, x)]


@lowers(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_per_channel_cachemask(out: Result, *arguments: Any) -> Sequence[Tensor]:
    return [fake_quantize_per_channel(out, *arguments)]


@lowers_named("torchao.quantize_affine_float8_non_decomposed.default")
def quantize_float8(out: Result, x: Tensor, scale: Tensor, _: object) -> Tensor:
    if out.dtype not in FLOAT8:
        raise UnsupportedError("a format of floats other than E4M3 and E5M2")
    return out.builder.add("quantize", [x.to(torch.float32) / _by_block(scale, x)], out.dtype)


@lowers_named("torchao.dequantize_affine_float8_non_decomposed.default")
def dequantize_float8(out: Result, q: Tensor, scale: Tensor, _: object) -> Tensor:
    return out.cast(q.to(torch.float32) * _by_block(scale, q))


@lowers_named("tensorrt.quantize_op.default")
def modelopt_quantize(
    out: Result,
    x: Tensor,
    amax: Tensor,
    bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
    *_: object,
) -> Tensor:
    amax = amax.to(torch.float32)
    if (bits, exponent_bits) == (8, 4):
        return out.cast(_modelopt_fp8(x.to(torch.float32), amax))
    if exponent_bits:
        raise UnsupportedError("a format of floats other than E4M3")
    high = 2 ** (bits - 1 + unsigned) - 1
    low = 0 if unsigned else -high if narrow_range else -high - 1
    inverse = (amax <= _LEAST_AMAX).where(0, (1 / amax) * high)
    step = (amax <= _LEAST_AMAX).where(0, 1 / inverse)
    whole = _through_bytes(_rounded(x.to(torch.float32) * inverse, 0, low, high), low, high)
    return x.ne(x).where(x, out.cast(whole * step))


def _modelopt_fp8(x: Tensor, amax: Tensor) -> Tensor:
    inverse = (1 / (amax <= _LEAST_FP8_AMAX).where(1, amax)) * _GREATEST_FP8
    narrow = x.builder.add("quantize", [x * inverse], torch.float8_e4m3fn)
    return narrow.to(torch.float32) * (1 / inverse)


def _rounded(scaled: Tensor, zero: Operand, low: Operand, high: Operand) -> Tensor:
    return (scaled.unary("round") + zero).clamp(low, high)


def _dequantized(q: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    if zeros is None:
        return q * scales
    if promote(q, zeros) in _BYTES:  # Then eager's difference wraps.
        return (q - zeros) * scales
    dtype = promote(scales, zeros)
    return (q.to(dtype) - zeros.to(dtype)) * scales


def _fake_quantized(x: Tensor, scale: Operand, zero: Operand, low: int, high: int) -> Tensor:
    scaled = x.widen() * _reciprocal(scale)
    scaled = scaled.ne(scaled).where(-math.inf, scaled)  # Eager makes the least value of a NaN.
    return ((_through_bytes(_rounded(scaled, zero, low, high), low, high) - zero) * scale).to(
        x.dtype
    )


def _through_bytes(whole: Tensor, low: int, high: int) -> Tensor:
    """Shows the core that floats from `low` to `high` can be stored in eight bits, if they can."""
    for dtype in _BYTES:
        if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max:
            return whole.to(dtype).to(whole.dtype)
    return whole


def _reciprocal(scale: Operand) -> Operand:
    if isinstance(scale, Tensor):
        return 1 / scale.widen()
    assert isinstance(scale, int | float)
    return 1 / scale if scale else math.inf


def _number(x: Operand, dtype: torch.dtype) -> Operand:
    """A tensor of one element, made to act as its `item()` would."""
    return x.reshape([]).to(dtype) if isinstance(x, Tensor) else x


def _along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    return vector.reshape(replaced([1] * x.rank, axis, x.shape[axis]))


def _by_group(values: Tensor, x: Tensor) -> Tensor:
    """One for each element of a matrix, from one for each group in its rows."""
    rows, depth = x.shape
    groups = values.count(range(values.rank)) // rows
    values = values.reshape([rows, groups])
    return values if groups == 1 else values.repeat_each(1, depth // groups)


def _by_block(scales: Tensor, x: Tensor) -> Tensor:
    """Scales that broadcast to `x`, from one for each of its equal blocks."""
    for axis in range(x.rank) if scales.rank == x.rank else ():
        if not same(scales.shape[axis], 1):
            scales = scales.repeat_each(axis, x.shape[axis] // scales.shape[axis])
    return scales


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of each row, and of zero."""
    return x.reduce("min", x.axes(-1)).min(0), x.reduce("max", x.axes(-1)).max(0)
