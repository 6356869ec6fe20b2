"""The dynamic sizes of an exported program, in the core's terms."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from cupola._core import Size
from cupola.base import formula
from cupola.base.formula import Extent, Formula
from cupola.capture.domain import Domain, Range, linear, shapes_of, sources_in
from cupola.capture.grid import Grid
from cupola.capture.inputs import Example
from cupola.errors import InputError, UnsupportedError

_POINTS = 2**15


class RangeError(UnsupportedError):
    """Export's graph is wrong for part of a dynamic range, so PyTorch cannot run it either."""


class Sizes:
    """Translates export's sizes into the core's.

    Attributes:
        sources: Where each symbol is read from.
        usual: Each symbol's value in the examples, which are within the `domain`.
        ranges: Each symbol's least and greatest value.
        conditions: What was assumed beyond the ranges, which every call must check.
    """

    def __init__(self, domain: Domain, examples: Sequence[Example]) -> None:
        self.domain = domain
        self.sources, self.ranges = domain.sources, domain.ranges
        self.usual = domain.point_of([example.tensor.shape for example in examples])
        self.conditions = list(domain.conditions)
        self._symbols = {name: Size.symbol(name, *bounds) for name, bounds in self.ranges.items()}

    def formula_of(self, size: Any) -> Formula:
        result = formula.from_size(size)
        if not formula.symbols_in(result) <= self.sources.keys():
            raise UnsupportedError("a size that depends on data")
        return result

    def extent(self, size: int | torch.SymInt) -> Extent:
        return self.evaluate(self.formula_of(size))

    def evaluate(self, size: Formula) -> Extent:
        if not formula.is_integral(size):
            raise UnsupportedError("a dynamic size that is rounded from a float")
        if ["Equality", size, 1] in self.conditions:  # A lowering must see that it broadcasts.
            return 1
        result: Extent = formula.evaluate(size, self._symbols)
        return result

    def knows(self, value: object) -> bool:
        """Whether a traced value is a number that follows from the inputs' shapes."""
        if not isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return False
        try:
            self.formula_of(value)
        except UnsupportedError:
            return False
        return True

    def require(self, condition: Formula) -> None:
        if not formula.is_certain(condition, self._symbols) and condition not in self.conditions:
            self.conditions.append(condition)

    def require_if_breakable(self, conditions: Iterable[Formula]) -> None:
        """Only those that some allowed sizes are found to break, as a check takes a call's time."""
        for condition in {repr(each): each for each in conditions}.values():
            grid = Grid(self.ranges, self.usual, [condition, *self.conditions], _POINTS)
            if (grid.where(*self.conditions) & ~grid.where(condition)).any():
                self.conditions.append(condition)

    def counterexample(self, a: Extent, b: Extent) -> dict[str, int] | None:
        """Allowed sizes at which `a` and `b` differ: the usual ones, or with one at its least.

        The least matter, as export reasons as if no dynamic size were 1.
        """
        corners = [self.usual | {name: low} for name, (low, _) in self.ranges.items()]
        for sizes in (self.usual, *corners):
            allowed = formula.all_hold(self.conditions, sizes)
            difference = a - b
            if allowed and (
                difference if isinstance(difference, int) else difference.evaluate(sizes)
            ):
                return sizes
        return None


def fitted(
    ranges: dict[str, Range], traced: Sequence[torch.Tensor], examples: Sequence[Example]
) -> dict[str, Range]:
    """Checks examples against a program that the user exported. An `Input` narrows its ranges."""
    shapes, ranges = shapes_of(traced), dict(ranges)
    usual = {
        name: source.solve(examples[source.input].tensor.shape[source.axis])
        for name, source in reversed(list(sources_in(shapes)))
        if source.axis < examples[source.input].tensor.dim()
    }
    for shape, value, example in zip(shapes, traced, examples, strict=True):
        tensor = example.tensor
        if not set().union(*map(formula.symbols_in, shape)) <= ranges.keys():
            raise UnsupportedError(
                f"the shape of '{example.name}' cannot be solved for its dynamic sizes: each must "
                "appear alone, or scaled and shifted by constants, on some axis of some input"
            )
        if (
            tensor.dim() != len(shape)
            or tensor.dtype != value.dtype
            or list(tensor.shape) != [formula.evaluate(size, usual) for size in shape]
        ):
            raise InputError(
                f"'{example.name}' is {tensor.dtype} {list(tensor.shape)}, but the program was "
                f"exported for {value.dtype} {list(value.shape)}"
            )
        for axis, size in enumerate(shape):
            _narrow(ranges, size, example, axis)
    return ranges


def refuse_unmet(domain: Domain, examples: Sequence[Example]) -> None:
    """An engine that could not take its own example would be of little use."""
    if not domain.has([example.tensor.shape for example in examples]):
        found = " and ".join(
            f"{examples[x.input].name}.shape[{x.axis}] is {examples[x.input].tensor.shape[x.axis]}"
            for x in domain.sources.values()
        )
        raise InputError(
            f"{found} in the example, but the program was exported for other sizes: compile the "
            "model itself, or export it with such an example"
        )


def _narrow(ranges: dict[str, Range], size: Formula, example: Example, axis: int) -> None:
    if (spec := example.spec) is None:
        return
    low, high = spec.min_shape[axis], spec.max_shape[axis]
    least = most = spec.opt_shape[axis]
    if names := formula.symbols_in(size):
        name = names.pop()
        source = linear(size, name, 0, axis)
        if names or source is None:
            return  # It follows from other axes, whose ranges bound it.
        start, end = ranges[name]
        start = 1 if start == 2 else start  # Export's way of writing "any size".
        least = start * source.scale + source.offset
        most = high if end is None else end * source.scale + source.offset
        ranges[name] = (source.solve(low + source.scale - 1), source.solve(high))
    if low < least or high > most:
        raise InputError(
            f"axis {axis} of '{example.name}' is given the range {low} to {high}, but the model "
            f"and its other inputs allow only {least} to {most}"
        )
