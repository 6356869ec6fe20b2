"""The ops by which a mixture of experts counts its rows, and multiplies them in groups."""

import torch

from cupola.base.formula import Extent, greatest, same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.matmul import matmul
from cupola.lower.registry import aten, lowers, lowers_named
from cupola.lower.tensor import Tensor, counter_for, require_one_dtype

_OF_TRANSFORMERS = "transformers.grouped_mm_fallback.default"
GROUPED_PRODUCTS = (str(aten._grouped_mm.default), _OF_TRANSFORMERS)
_MOST_COMPARISONS = 2**17  # Of each element with each bin. Beyond them, atomics are cheaper.


@lowers(aten._grouped_mm.default)
@lowers_named(_OF_TRANSFORMERS)
def grouped_mm(
    out: Result,
    x: Tensor,
    stack: Tensor,
    ends: Tensor | None,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The rows up to `ends[e]` meet `stack[e]`. Any that are left over give zeros."""
    if bias is not None or out.dtype != x.dtype:
        raise UnsupportedError("a grouped product with a bias, or a result of another dtype")
    if ends is None:
        return matmul(out, x, stack)
    if (x.rank, stack.rank) != (2, 3):
        raise UnsupportedError("a grouped product whose offsets divide anything but rows")
    require_one_dtype(x, stack)
    builder, (experts, _, columns) = out.builder, stack.shape
    if same(experts, 0):
        return out.full(0)
    has_ended = ends.to(torch.int64) <= builder.iota([x.shape[0], 1])
    ids = has_ended.to(torch.int32).reduce("add", [1]).reshape(x.shape[:1]).to(torch.int64)
    operands = [x, stack.reshape([experts, x.shape[1], columns]).transpose(), ids.min(experts - 1)]
    tf32 = x.dtype == torch.float32 and builder.tf32.matmul
    products = builder.add("routed", operands, tf32=int(tf32))
    return (ids < experts).unsqueeze(1).where(products, 0).reshape(out.shape)


@lowers(aten.histc.default)
def histc(out: Result, x: Tensor, bins: Extent, low: float, high: float) -> Tensor:
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise UnsupportedError("a histogram whose range follows from the data")
    if x.dtype in (torch.float16, torch.bfloat16):
        raise UnsupportedError("a histogram in 16 bits")
    x, builder = x.flatten(), out.builder
    if not x.dtype.is_floating_point:
        x, low, high = x.to(torch.int64), int(low), int(high)
    is_inside = (x >= low) & (x <= high)
    width = builder.literal(high, x.dtype) - low
    places = is_inside.where((x - low) * bins / width, 0).to(torch.int64).min(bins - 1)
    if greatest(bins * x.shape[0]) <= _MOST_COMPARISONS:
        hits = builder.iota([bins, 1]).eq(places) & is_inside
        return out.cast(hits.to(torch.int64).reduce("add", [1]).reshape(out.shape))
    counts = builder.literal(0, counter_for(x.shape[0]), out.shape)
    return out.cast(counts.scatter([places], is_inside.to(counts.dtype), "add"))
