"""Evaluates conditions on dynamic sizes at many sizes at once."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy

from cupola._core import Size
from cupola.base import formula
from cupola.base.formula import Formula

Point: TypeAlias = dict[str, int]
Ranges: TypeAlias = Mapping[str, tuple[int, int | None]]
Mask: TypeAlias = numpy.ndarray[Any, Any]

_DENSE = 2**16  # So many of a range's least sizes are looked at one by one.
_LARGE = [2**power for power in range(17, 25)]
_MOST_POINTS = 2**20
_MOST_CROSSED, _SAMPLED = 2**22, 2**13
_MOST_ELEMENTS = 2**40  # Of any product of sizes. No call has more.


def _rounding(function: Any) -> Any:
    return lambda x: numpy.int64(function(x))


def _add(*terms: Any) -> Any:
    """A slice with no end stops at the greatest int64, and a sum of that may not fit one."""
    a, b = (float(x) if isinstance(x, int) and abs(x) > _MOST_ELEMENTS else x for x in terms)
    return a + b


_ON_ARRAYS = {
    "Add": _add,
    "Min": numpy.minimum,
    "Max": numpy.maximum,
    "Not": numpy.logical_not,
    "ToFloat": numpy.float64,
    "TruncToInt": _rounding(numpy.trunc),
    "FloorToInt": _rounding(numpy.floor),
    "CeilToInt": _rounding(numpy.ceil),
    "RoundToInt": _rounding(numpy.rint),
    "OpaqueUnaryFn_sqrt": numpy.sqrt,
    "OpaqueUnaryFn_log2": numpy.log2,
}


def evaluate(size: Formula, arrays: Mapping[str, Any]) -> Any:
    with numpy.errstate(all="ignore"):
        return formula.evaluate(size, arrays, _ON_ARRAYS)


def window(low: int, high: int | None) -> tuple[Any, bool]:
    """Sizes of a range, in order, and whether they are all that it has."""
    if high is not None and high - low <= _DENSE:
        return numpy.arange(low, high + 1), True
    large = [size for size in _LARGE if size > low and (high is None or size < high)]
    return numpy.unique([*range(low, low + _DENSE), *large, high or low]), False


def is_certain(condition: Formula, ranges: Ranges) -> bool:
    """Whether it is proved over all of the ranges: by the core, or by trying every size."""
    names = sorted(formula.symbols_in(condition))
    if formula.is_certain(condition, {name: Size.symbol(name, *ranges[name]) for name in names}):
        return True
    ends = [ranges[name] for name in names]
    if (
        math.prod(math.inf if high is None else high - low + 1 for low, high in ends)
        <= _MOST_POINTS
    ):
        sizes = numpy.ix_(*(numpy.arange(low, (high or 0) + 1) for low, high in ends))
        return bool(numpy.all(evaluate(condition, dict(zip(names, sizes, strict=True)))))
    for name, (low, high) in zip(names, ends, strict=True):
        if low <= 1 and low != high:  # The core often can once 0 and 1 are set apart.
            parts = ((low, low), (low + 1, high))
            return all(is_certain(condition, {**ranges, name: part}) for part in parts)
    return False


class Grid:
    """All sizes within some ranges, or if those are too many, such as tell `conditions` apart.

    A mask has an axis for each of `names`, or if even a few sizes of each would make too many
    points, one axis for a sample of those. The other symbols stay at their `usual` sizes.
    """

    def __init__(
        self, ranges: Ranges, usual: Point, conditions: Iterable[Formula], most: int = _MOST_POINTS
    ) -> None:
        relations = {repr(x): x for each in conditions for x in relations_in(each)}.values()
        self.usual = usual
        self.names = [x for x in ranges if any(x in formula.symbols_in(y) for y in relations)]
        self.sizes: dict[str, Any] = {}
        windows = {name: window(*ranges[name])[0] for name in self.names}
        for done, name in enumerate(sorted(windows, key=lambda name: len(windows[name]))):
            share = int(most ** (1 / (len(windows) - done)))
            own = [x for x in relations if formula.symbols_in(x) == {name}]
            self.sizes[name] = _thinned(name, windows[name], usual[name], own, share)
            most = max(most // len(self.sizes[name]), 1)
        columns = [self.sizes[name] for name in self.names]
        if is_sampled := math.prod(map(len, columns)) > _MOST_CROSSED:
            axes = _sample(columns, [usual[name] for name in self.names])
        else:
            axes = list(numpy.ix_(*columns))
        self.arrays: dict[str, Any] = usual | dict(zip(self.names, axes, strict=True))
        reals = {name: numpy.float64(sizes) for name, sizes in self.arrays.items()}
        elements = math.prod((reals[name] for name in self.names), start=numpy.ones(()))
        # So many sizes are not all of one tensor, and their product says nothing.
        self.everywhere: Mask = numpy.asarray((elements <= _MOST_ELEMENTS) | is_sampled)
        if elements.max() > _DENSE:  # Products of such sizes might overflow.
            sides = {repr(y): y for x in relations if isinstance(x, list) for y in x[1:]}
            for side in sides.values():
                self.everywhere = self.everywhere & (abs(evaluate(side, reals)) <= _MOST_ELEMENTS)

    def where(self, *conditions: Formula) -> Mask:
        masks = (evaluate(condition, self.arrays) for condition in conditions)
        return functools.reduce(numpy.logical_and, masks, self.everywhere)

    @functools.cached_property
    def distance(self) -> Mask:
        """Of each point from the usual sizes."""
        ratios = ((self.arrays[name] + 1) / (self.usual[name] + 1) for name in self.names)
        return sum((abs(numpy.log(x)) for x in ratios), numpy.zeros(self.everywhere.shape))

    def ranked(self, mask: Mask, cost: Mask, shares: Sequence[float] = (0,)) -> list[Point]:
        """Points of a mask that is not empty. A share of 0 is the cheapest, and 1 the dearest."""
        places = numpy.flatnonzero(mask)
        order = numpy.argsort(numpy.ravel(cost)[places], kind="stable")
        chosen = dict.fromkeys(places[order[round(x * (len(order) - 1))]] for x in shares)
        return [self._point(place) for place in chosen]

    def along(self, mask: Mask, name: str) -> Mask:
        """Which of a symbol's `sizes` some point of a mask has."""
        sizes = self.arrays[name]
        others = tuple(axis for axis, length in enumerate(sizes.shape) if length == 1)
        return numpy.isin(self.sizes[name], sizes[mask.any(others, keepdims=True)])

    def _point(self, place: int) -> Point:
        arrays = {x: numpy.broadcast_to(self.arrays[x], self.everywhere.shape) for x in self.names}
        return self.usual | {name: int(sizes.flat[place]) for name, sizes in arrays.items()}


def relations_in(condition: Formula) -> Iterator[Formula]:
    match condition:
        case ["And" | "Or" | "Not", *parts]:
            for part in parts:
                yield from relations_in(part)
        case _:
            yield condition


def _thinned(name: str, sizes: Any, usual: int, relations: list[Formula], count: int) -> Any:
    """About `count` sizes, with the first and last at which the relations fall out in each way."""
    if len(sizes) <= count:
        return numpy.union1d(sizes, [usual])
    outcomes = numpy.zeros(len(sizes), numpy.int64)
    for relation in relations:
        outcomes = outcomes * 1_000_003 + evaluate(relation, {name: sizes})
    first = numpy.unique(outcomes, return_index=True)[1]
    last = len(sizes) - 1 - numpy.unique(outcomes[::-1], return_index=True)[1]
    spread = numpy.geomspace(1, len(sizes), max(count // 2, 2)).round().astype(int) - 1
    chosen = [*range(max(count // 2, 4)), *spread, *first[:count], *last[:count]]
    return numpy.union1d(sizes.take(chosen, mode="clip"), [usual])


def _sample(columns: Sequence[Any], usual: Sequence[int]) -> list[Any]:
    """Each symbol's size at some points: where it alone is unusual, where all are alike, and where
    a few of them are drawn at random."""
    draw = numpy.random.default_rng(0)
    alike = numpy.unique(numpy.concatenate(columns))
    shares = draw.random(_SAMPLED) ** 2
    sampled = []
    for own, size in zip(columns, usual, strict=True):
        alone = [x if x is own else numpy.full(len(x), size) for x in columns]
        drawn = numpy.where(draw.random(_SAMPLED) < shares, draw.choice(own, _SAMPLED), size)
        sampled.append(
            numpy.concatenate([*alone, numpy.where(numpy.isin(alike, own), alike, size), drawn])
        )
    return sampled
