"""Matrix products."""

import torch

from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, broadcast_shapes, require_one_dtype


@lowers(aten.linear.default)
def linear(out: Result, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = contract(x, weight).reshape(out.shape)
    return result if bias is None else result + out.cast(bias)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(out: Result, a: Tensor, b: Tensor) -> Tensor:
    return contract(a, b.transpose()).reshape(out.shape)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(out: Result, bias: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    result = matmul(out, a, b)
    result = result if alpha == 1 else result * alpha
    if beta == 0:  # Then not even a NaN in the bias counts.
        return result
    return out.cast(result + (bias if beta == 1 else bias * beta))


@lowers(aten.addbmm.default)
def addbmm(out: Result, bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    depth = a.shape[0] * a.shape[2]
    a, b = a.transpose(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(out, bias, a, b, **scales)


@lowers(aten.bilinear.default)
def bilinear(out: Result, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, rows, columns = weight.shape
    by_b = contract(b, weight.reshape([outputs * rows, columns])).reshape([*out.shape, rows])
    terms = by_b * a.unsqueeze(-2)
    result = terms.reduce("add", terms.axes(-1)).reshape(out.shape)
    return result if bias is None else result + bias


def contract(a: Tensor, b: Tensor, tf32: bool | None = None) -> Tensor:
    """Sums over the last axis of both. A vector counts as a matrix of one row.

    Whether float32 may be rounded to `tf32` is by default as for any matmul.
    """
    require_one_dtype(a, b)
    a, b = (x if x.rank > 1 else x.unsqueeze(0) for x in (a, b))
    if not a.dtype.is_floating_point:
        terms = a.unsqueeze(-2) * b.unsqueeze(-3)
        return terms.reduce("add", terms.axes(-1))
    if b.rank > 2:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a = a.broadcast([*batch, *a.shape[-2:]])
        b = b.broadcast([*batch, *b.shape[-2:]])
    b = b.respell([*b.shape[:-1], a.shape[-1]])
    if tf32 is None:
        tf32 = a.dtype == torch.float32 and a.builder.tf32.matmul
    return a.builder.add("matmul", [a, b], tf32=int(tf32))
