"""Distances between rows. The differences are summed as they are formed, and never stored."""

import torch

from cupola.lower.builder import Result
from cupola.lower.reductions import norm
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor


@lowers(aten._cdist_forward.default)
def cdist(out: Result, a: Tensor, b: Tensor, order: float, _: object) -> Tensor:
    return _length(out, a.widen().unsqueeze(-2) - b.widen().unsqueeze(-3), order)


@lowers(aten._pdist_forward.default)
def pdist(out: Result, x: Tensor, order: float) -> Tensor:
    """Pairs are counted from the last, so that those of a row start at a triangular number."""
    last = x.shape[0] - 1
    pair = (out.shape[0] - 1) - x.builder.iota(out.shape)
    row = (((pair * 8 + 1).to(torch.float64).unary("sqrt") - 1) / 2).to(torch.int64)
    column = pair - row * (row + 1) / 2
    return _length(
        out, x.widen().take(0, (last - 1) - row) - x.widen().take(0, last - column), order
    )


def _length(out: Result, difference: Tensor, order: float) -> Tensor:
    return out.cast(norm(difference, order, difference.axes(-1))).reshape(out.shape)
