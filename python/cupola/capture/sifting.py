"""Finds which of a trace's questions are guards: those whose answers its graph depends on.

All of the model's own are. An op asks mostly for the sake of strides, which are nothing to an
engine, so it is run on fake tensors at sizes that would answer otherwise. If its results have the
traced shapes there too, the question is dropped. The rest of PyTorch asks whether a size is 0 or 1
only to take a short cut.
"""

import functools
import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from cupola.base import formula, torch_private
from cupola.base.formula import Formula
from cupola.base.torch_private import pytree
from cupola.capture.grid import Grid, Mask, Point, Ranges, relations_in
from cupola.capture.questions import OpCall, Question, Questions, TensorType
from cupola.capture.refusals import brief
from cupola.capture.replay import replay
from cupola.capture.tracing import tracing
from cupola.errors import UnsupportedError

_POINTS = 2**15
_SAMPLES = (0, 0.5, 1)  # Of the points that answer otherwise, from the nearest to the farthest.


@dataclass(frozen=True)
class Guard:
    """With a `failure`, the model raises that wherever only the earlier guards hold."""

    condition: Formula
    is_models: bool = False
    failure: str | None = None


def guards(
    questions: Questions, ranges: Ranges, known: Sequence[Formula], values: Sequence[Any]
) -> list[Guard]:
    """In order. Sizes are `known` to meet some conditions. `values` are those of the graph."""
    if pending := [each for each in questions.asked if each not in questions.verdicts]:
        earlier = [x.condition for x in questions.verdicts.values() if x and not x.is_models]
        with tracing(), warnings.catch_warnings(action="ignore"), torch.no_grad():
            sieve = _Sieve(questions.environment, pending, ranges, [*known, *earlier], values)
            for _, group in itertools.groupby(pending, lambda each: _outermost(each.call)):
                questions.verdicts |= sieve.judge(list(group))
    return list(filter(None, questions.verdicts.values()))


class _Sieve:
    def __init__(
        self,
        environment: Any,
        questions: Sequence[Question],
        ranges: Ranges,
        known: Sequence[Formula],
        values: Sequence[Any],
    ) -> None:
        traced = torch_private.traced_values(environment)
        replaced = {str(x): formula.from_sympy(environment.replace(x)) for x in traced}
        self._conditions: dict[Any, Formula] = {}
        for condition in dict.fromkeys(each.condition for each in questions):
            if not condition.has(torch_private.sympy_functions().IsNonOverlappingAndDenseIndicator):
                found = formula.substitute(formula.from_sympy(condition), replaced)
                if formula.symbols_in(found) <= ranges.keys():  # Any other symbol is a stride.
                    self._conditions[condition] = found
        self._traced = {str(symbol): int(x) for symbol, x in traced.items() if x.is_Integer}
        usual = {name: self._traced[name] for name in ranges}
        self._grid = Grid(ranges, usual, [*known, *self._conditions.values()], _POINTS)
        self._allowed = self._grid.where(*known)
        self._breaks = functools.cache(lambda x: ~self._grid.where(self._conditions[x]))
        self._sizes = _sizes_of(values)
        self._fakes = torch_private.fake_tensors()
        self._outcomes: dict[Any, bool | Exception] = {}

    def judge(self, group: list[Question]) -> dict[Question, Guard | None]:
        """Of the questions that one op asked, with the ops within it, or that no op did."""
        verdicts: dict[Question, Guard | None] = dict.fromkeys(group)
        group = [each for each in group if each.condition in self._conditions]
        masks = map(self._breaks, {each.condition for each in group})
        broken = sum(masks, numpy.zeros(self._allowed.shape))
        # Each is tried as nearly alone as it can be, and then with as many others.
        for company in (broken, -broken):
            for question in (each for each in group if not verdicts[each]):
                guard = verdicts[question] = self._judge(question, company)
                if guard and not guard.is_models:
                    self._allowed = self._allowed & ~self._breaks(question.condition)
        return verdicts

    def _judge(self, question: Question, company: Mask) -> Guard | None:
        condition, call = self._conditions[question.condition], question.call
        if call is None:
            is_short_cut = not question.is_models and self._is_short_cut(condition)
            return None if is_short_cut else Guard(condition, question.is_models)
        others = self._allowed & self._breaks(question.condition)
        is_needed = torch.Tag.inplace_view in getattr(call.op, "tags", ())
        is_needed |= self._equates_operands(condition, call)
        if not others.any():
            return Guard(condition) if is_needed else None
        others &= company == company[others].min()
        points = self._grid.ranked(others, self._grid.distance, _SAMPLES)
        if not is_needed and all(self._agrees(call, point) for point in points):
            return None
        if not is_needed and not self._agrees(call, self._grid.usual):  # It cannot be run again.
            return None if self._is_short_cut(condition) else Guard(condition)
        errors = []
        for point in points:  # The farthest may take long: a split there has millions of pieces.
            if not isinstance(outcome := self._outcome(_outermost(call), point), Exception):
                return Guard(condition)
            errors.append(outcome)
        return Guard(condition, failure=brief(errors[0]))

    def _is_short_cut(self, condition: Formula) -> bool:
        """Whether it says only that some tensor has more than one element along some axes."""

        def is_size(size: Formula) -> bool:
            is_product = isinstance(size, list) and size[0] == "Mul"
            factors = (x for x in size[1:] if not isinstance(x, int)) if is_product else ()  # type: ignore[index]
            return repr(size) in self._sizes or (is_product and all(map(is_size, factors)))

        match condition:
            case ["And", *parts]:
                return all(map(self._is_short_cut, parts))
            case ["Or", *parts]:
                return any(map(self._is_short_cut, parts))
            case ["Unequality" | "StrictGreaterThan", size, 0 | 1] | ["GreaterThan", size, 1 | 2]:
                return is_size(size)
            case ["Unequality" | "StrictLessThan", 0 | 1, size] | ["LessThan", 1 | 2, size]:
                return is_size(size)
        return False

    def _equates_operands(self, condition: Formula, call: OpCall) -> bool:
        """A lowering counts on that, where the op might broadcast to the same shape instead."""
        for relation in relations_in(condition):
            match relation:
                case ["Equality", *sides] if formula.evaluate(relation, self._traced):
                    sizes = _sizes_of(call.arguments)
                    if all(isinstance(x, int) or repr(x) in sizes for x in sides):
                        return True
        return False

    def _agrees(self, call: OpCall, point: Point) -> bool:
        outcome = self._outcome(call, point)
        return call.results is None if isinstance(outcome, Exception) else outcome

    def _outcome(self, call: Any, point: Point) -> bool | Exception:
        if (key := (call, *point.values())) not in self._outcomes:
            self._outcomes[key] = replay(call, self._traced | point, self._fakes)
        return self._outcomes[key]


def _outermost(call: OpCall | None) -> OpCall | None:
    return _outermost(call.caller) if call and call.caller else call


def _sizes_of(values: Any) -> set[str]:
    """The dynamic sizes of some tensors, as the text of their formulas."""
    leaves = pytree.tree_leaves(pytree.tree_map_only(torch.Tensor, TensorType.of, values))
    sizes = (size for x in leaves if isinstance(x, TensorType) for size in x.shape)
    found = set()
    for expression in {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}:
        with suppress(UnsupportedError):
            found.add(repr(formula.from_sympy(expression)))
    return found
