"""Scaled dot-product attention."""

import math

import torch

from cupola.errors import UnsupportedError
from cupola.formula import Extent, same
from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, product


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    out: Result,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if dropout:
        raise UnsupportedError("dropout in training mode: call model.eval() first")
    depth, length = query.shape[-1], key.shape[-2]
    if not isinstance(depth, int) or not isinstance(value.shape[-1], int):
        raise UnsupportedError("a dynamic head size")
    *batch, heads, queries, _ = out.shape if len(out.shape) > 2 else [1, *out.shape]
    key_heads, value_heads = (x.shape[-3] if x.rank > 2 else 1 for x in (key, value))
    groups = value_heads if same(key_heads, 1) else key_heads
    if not same(value_heads, groups) and not same(value_heads, 1):
        raise UnsupportedError("keys and values with different numbers of heads")

    def one_batch_axis(x: Tensor, *shape: Extent) -> Tensor:
        return x.broadcast([*batch, *shape]).reshape([product(batch), *shape])

    operands = [
        one_batch_axis(query, heads, queries, depth).transpose(1, 2),
        one_batch_axis(key, groups, length, depth).transpose(1, 2),
        one_batch_axis(value, groups, length, value.shape[-1]).transpose(1, 2),
    ]
    if mask is not None:
        operands.append(one_batch_axis(mask, heads, queries, length))
    result = out.builder.add(
        "attention",
        operands,
        causal=int(causal),
        scale=1 / math.sqrt(depth or 1) if scale is None else float(scale),
        tf32=int(out.dtype == torch.float32 and out.builder.tf32.matmul),
    )
    return result.transpose(1, 2).reshape(out.shape)
