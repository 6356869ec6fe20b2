"""Running sums, products and extremes."""

import functools

from cupola.lower.builder import Result
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor


def _accumulate(combine: str, out: Result, x: Tensor, axis: int, **_: object) -> Tensor:
    return out.cast(x).scan(combine, axis)


def _running_extreme(combine: str, out: Result, x: Tensor, axis: int) -> list[Tensor]:
    """The position is the last at which the extreme was met."""
    best = x.scan(combine, axis)
    here = x.builder.iota(x.at_least_1d().shape, axis).reshape(x.shape)
    # As a product, it is the next scan that widens the booleans, and only those are stored.
    return [best, ((x.eq(best) | x.ne(x)).to(here.dtype) * here).scan("max", axis)]


lowers(aten.cumsum.default)(functools.partial(_accumulate, "add"))
lowers(aten.cumprod.default)(functools.partial(_accumulate, "mul"))
lowers(aten.cummax.default)(functools.partial(_running_extreme, "max"))
lowers(aten.cummin.default)(functools.partial(_running_extreme, "min"))
