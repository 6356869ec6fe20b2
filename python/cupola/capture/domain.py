"""The shapes that a model's inputs may have together."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy
import torch

from cupola._core import Size
from cupola.base import formula
from cupola.base.formula import Formula, Source
from cupola.capture import grid
from cupola.capture.grid import Point

Shapes = Sequence[Sequence[Formula]]
Range = tuple[int, int | None]


@dataclass(frozen=True)
class Domain:
    """Each input's shape in terms of symbols, which keep to their `ranges` and to `conditions`."""

    shapes: Shapes
    ranges: dict[str, Range]
    conditions: list[Formula] = field(default_factory=list)

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        return dict(reversed(list(sources_in(self.shapes))))

    def shapes_at(self, point: Point) -> list[list[int]]:
        return [[formula.evaluate(size, point) for size in shape] for shape in self.shapes]

    def point_of(self, shapes: Sequence[Sequence[int]]) -> Point:
        return {name: x.solve(shapes[x.input][x.axis]) for name, x in self.sources.items()}

    def has(self, shapes: Sequence[Sequence[int]]) -> bool:
        point = self.point_of(shapes)
        conditions = [*self._bounds(), *self.conditions]
        fits = self.shapes_at(point) == [list(shape) for shape in shapes]
        return fits and formula.all_hold(conditions, point)

    def relates_inputs(self, condition: Formula) -> bool:
        """Whether it says that sizes of several inputs differ, or how."""
        inputs = {self.sources[name].input for name in formula.symbols_in(condition)}
        return len(inputs) > 1 and condition[0] != "Equality"  # type: ignore[index]

    def ranges_for(self, shapes: Shapes) -> dict[str, Range]:
        """Those of the symbols of a trace whose inputs have these shapes. They start at 1."""
        symbols = {name: Size.symbol(name, *ends) for name, ends in self.ranges.items()}
        found: dict[str, Range] = {}
        for name, source in sources_in(shapes):
            size = self.shapes[source.input][source.axis]
            extent = formula.evaluate(size, symbols)
            low, high = (extent, extent) if isinstance(extent, int) else extent.range
            is_open = any(self.ranges[each][1] is None for each in formula.symbols_in(size))
            ends = source.solve(low + source.scale - 1), None if is_open else source.solve(high)
            found[name] = overlap(found.get(name, (1, None)), ends)
        return found

    def symbols_in_terms_of(self, other: "Domain") -> dict[str, Formula]:
        def solve(source: Source) -> Formula:
            size = other.shapes[source.input][source.axis]
            for name in formula.symbols_in(size):
                if linear(size, name, source.input, source.axis) == source:
                    return name
            if (source.scale, source.offset) == (1, 0):
                return size
            return ["FloorDiv", ["Add", size, -source.offset], source.scale]

        return {name: solve(source) for name, source in self.sources.items()}

    def within(self, other: "Domain") -> list[Formula]:
        """What the other's symbols must meet for its shapes to be among these."""
        symbols = self.symbols_in_terms_of(other)
        pairs = (
            (formula.substitute(ours, symbols), theirs)
            for both in zip(self.shapes, other.shapes, strict=True)
            for ours, theirs in zip(*both, strict=True)
        )
        conditions: list[Formula] = [["Equality", a, b] for a, b in pairs if a != b]
        conditions += [formula.substitute(x, symbols) for x in (*self._bounds(), *self.conditions)]
        return [each for each in conditions if not grid.is_certain(each, other.ranges)]

    def requiring(self, conditions: Iterable[Formula]) -> "Domain":
        """With more conditions. Ranges take their place as far as they can."""
        distinct = list({repr(x): x for x in (*self.conditions, *conditions)}.values())
        ranges = {
            name: _narrowed(name, ends, [x for x in distinct if formula.symbols_in(x) == {name}])
            for name, ends in self.ranges.items()
        }
        kept = [each for each in distinct if not grid.is_certain(each, ranges)]
        return replace(self, ranges=ranges, conditions=kept)

    def _bounds(self) -> Iterator[Formula]:
        for name, (low, high) in self.ranges.items():
            yield ["GreaterThan", name, low]
            if high is not None:
                yield ["LessThan", name, high]


def shapes_of(tensors: Iterable[torch.Tensor]) -> Shapes:
    return [[formula.from_size(size) for size in tensor.shape] for tensor in tensors]


def sources_in(shapes: Shapes) -> Iterator[tuple[str, Source]]:
    """The symbols that can be read off some shapes."""
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            names = formula.symbols_in(size)
            if len(names) == 1 and (source := linear(size, name := names.pop(), index, axis)):
                yield name, source


def linear(size: Formula, name: str, index: int, axis: int) -> Source | None:
    """How to solve an axis for a symbol, if its size is that scaled and shifted."""
    if formula.symbols_in(size) != {name} or not formula.is_integral(size):
        return None
    offset, at_one = (formula.evaluate(size, {name: value}) for value in (0, 1))
    symbol = Size.symbol(name, 0, None)
    scale = at_one - offset
    if scale > 0 and formula.same(formula.evaluate(size, {name: symbol}), symbol * scale + offset):
        return Source(index, axis, scale, offset)
    return None


def overlap(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min((x for x in (a[1], b[1]) if x is not None), default=None)


def _narrowed(name: str, ends: Range, conditions: Sequence[Formula]) -> Range:
    """Without the sizes at either end that are proved to break a condition."""
    if not conditions:
        return ends
    sizes, is_whole = grid.window(*ends)
    masks = [grid.evaluate(each, {name: sizes}) for each in conditions]
    met = numpy.flatnonzero(numpy.all(masks, axis=0))
    if not len(met):
        return ends
    first, last = int(sizes[met[0]]), int(sizes[met[-1]])
    beyond = {name: (last + 1, ends[1])}
    is_last = is_whole or (
        last != ends[1] and any(grid.is_certain(formula.negated(x), beyond) for x in conditions)
    )
    return first if first - ends[0] == met[0] else ends[0], last if is_last else ends[1]
