"""Finds the cases of a model: a program for each way that its declared sizes lead it.

The first trace holds for some sizes. The model is traced again at sizes that nothing holds for yet,
until there are none. A trace that computes what an earlier one does only widens that one's case.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy
import sympy
from torch.export import ExportedProgram

from cupola.base import formula, torch_private
from cupola.base.formula import Formula
from cupola.build.build import Prepared, prepare
from cupola.build.gaps import Gap, Gaps
from cupola.capture import equivalence, interplay, premises, questions
from cupola.capture.assumed import assumed, questions_on
from cupola.capture.declared import Declared
from cupola.capture.domain import Domain, shapes_of
from cupola.capture.export import export_at
from cupola.capture.grid import Grid, Point
from cupola.capture.inputs import Arguments
from cupola.capture.observations import Observations
from cupola.capture.premises import premises_of
from cupola.capture.refusals import brief
from cupola.capture.tracing import Trace, tensor_inputs
from cupola.capture.triton_calls import RetraceError
from cupola.errors import Error, InputError, UnsupportedError

MOST_CASES = 16
_MOST_TRACES = 40
_MOST_ELEMENTS = 2**28  # Of the inputs to trace with, unless the examples are near that.


def cases_of(first: Prepared, arguments: Arguments) -> tuple[list[Prepared], Gaps]:
    """The case of the examples comes first. All have the same state."""
    names = [example.name for example in first.examples]
    declared = first.premises.declared
    if declared is None:
        return [first], _gaps_of_program(first, names)
    declared = _as_traced(declared, first)
    if not declared.is_owed:
        return [first], Gaps(declared, names, [])
    _refuse_loop_over_a_size(declared, first, names)
    search = _Search(declared, arguments, first)
    search.run()
    gaps = Gaps(declared, names, search.gaps)
    gaps.refuse_misdeclared([case.sizes.domain for case in search.cases])
    return search.result(gaps), gaps


class _Search:
    def __init__(self, declared: Declared, arguments: Arguments, first: Prepared) -> None:
        self._declared, self._arguments, self._first = declared, arguments, first
        self._example = declared.domain.shapes_at(declared.usual)
        self.cases = [first]
        self.gaps: list[Gap] = []
        self._note_failures(first.exported)

    def run(self) -> None:
        for _ in range(_MOST_TRACES):
            if (point := self._next()) is None:
                return
            if (program := self._trace(point)) is None or self._widens_a_case(program, point):
                continue
            try:
                self._add(prepare(program, self._first.model, self._arguments, self._first.options))
            except RetraceError:
                raise
            except UnsupportedError as error:
                self.gaps.append(
                    Gap.of_refusal(self._where(premises_of(program).domain(program)), error)
                )
            if len(self.cases) == MOST_CASES:
                break
        self.gaps.append(Gap([], f"the model has more branches than {MOST_CASES} cases can hold"))

    def result(self, gaps: Gaps) -> list[Prepared]:
        cases = sorted(self.cases, key=lambda case: not case.sizes.domain.has(self._example))
        if not cases[0].sizes.domain.has(self._example):
            gap = gaps.at_usual()
            error = InputError if gap.is_models else UnsupportedError
            raise error(f"the examples' own sizes cannot be served: {gap.reason}")
        cases = self._without_interplay(cases, gaps)
        if len(cases) == 1:
            return cases
        state = list(dict.fromkeys(name for case in cases for name in case.traced.state.values()))
        dicts = set().union(*(case.premises.ordered_dicts for case in cases))
        keywords = max((case.premises.ordered_keywords for case in cases), key=len)
        for case in cases:  # They share a signature.
            premises.amend(case.exported, ordered_dicts=dicts, ordered_keywords=keywords)
        return [self._untuned_if_empty(case.again(self._arguments, state)) for case in cases]

    def _without_interplay(self, cases: list[Prepared], gaps: Gaps) -> list[Prepared]:
        """The first case stays, so any that would affect it go."""
        model, kept = self._first.model, cases[:1]
        assert model is not None

        def is_unaffected(case: Prepared, by: list[Prepared]) -> bool:
            others = [each.arguments for each in by if each.premises.changes_state]
            return not others or interplay.is_unaffected(model, case.arguments, others)

        for case in cases[1:]:
            if is_unaffected(case, kept) and all(is_unaffected(each, [case]) for each in kept):
                kept.append(case)
            else:
                reason = "with them, the model's results would depend on its earlier calls' sizes"
                gaps.add(case.sizes.domain, UnsupportedError(reason))
        return kept

    def _next(self) -> Point | None:
        """Sizes that are left: near the usual ones, but clear of 0 and 1 where that can be."""
        declared = self._declared
        regions = [self._where(case.sizes.domain) for case in self.cases]
        regions += [gap.conditions for gap in self.gaps]
        grid = Grid(declared.domain.ranges, declared.first, map(formula.all_of, regions))
        left = grid.everywhere & ~numpy.any([grid.where(*each) for each in regions], axis=0)
        if not left.any():
            return None
        cost = grid.distance
        is_example_left = not any(
            formula.evaluate(formula.all_of(x), declared.usual) for x in regions
        )
        for name in grid.names:
            size = grid.arrays[name]
            cost = cost + 1e4 * (size == 0) + 1e3 * (size == 1) + 1e2 * (size == 2)
            if is_example_left:
                cost = cost + 1e6 * ((size != declared.usual[name]) & (size != grid.usual[name]))
        return grid.ranked(left, cost)[0]

    def _trace(self, point: Point) -> ExportedProgram | None:
        """None if that fails, which makes a gap of all the sizes that would fail alike."""
        declared, model = self._declared, self._first.model
        assert model is not None
        now, usual = (
            sum(map(math.prod, x)) for x in (declared.domain.shapes_at(point), self._example)
        )
        if now > max(_MOST_ELEMENTS, 16 * usual):
            larger = [name for name, size in point.items() if size > declared.first[name]]
            beyond: list[Formula] = [["GreaterThan", name, point[name]] for name in larger]
            self.gaps.append(
                Gap(beyond, "the model takes another branch, at sizes too large to trace")
            )
            return None
        with questions.collected() as traces, warnings.catch_warnings(action="ignore"):
            try:
                program = export_at(model, self._arguments, declared, point)
                self._note_failures(program)
            except RetraceError:
                raise
            except Exception as error:
                self.gaps.append(self._gap_of(error, traces, point))
                return None
        return program

    def _gap_of(self, error: Exception, traces: list[questions.Questions], point: Point) -> Gap:
        shapes = self._declared.domain.shapes_at(point)
        domain = Domain(shapes, {})
        inputs = torch_private.inputs_of(traces[0].environment) if traces else []
        path: list[Formula] = []
        if len(inputs) == len(shapes):
            with suppress(UnsupportedError):
                found = assumed(inputs, self._declared.domain.ranges_for(shapes_of(inputs)))
                domain, path = found.domain(), found.path
        if isinstance(error, torch_private.data_dependent_error()):
            return Gap(self._where(domain), "the model branches on a tensor's value")
        if isinstance(error, Error):
            return Gap.of_refusal(self._where(domain), error)
        if unfit := [each for each in domain.conditions if domain.relates_inputs(each)]:
            # Inputs that must agree get no cases for where one of them would broadcast.
            ranges = self._declared.domain.ranges_for(domain.shapes)
            domain = Domain(domain.shapes, ranges, [*path, *unfit])
        return Gap.of_failure(self._where(domain), brief(error))

    def _note_failures(self, program: ExportedProgram) -> None:
        failures = premises_of(program).assumed(program).failures
        self.gaps += [Gap.of_failure(self._where(domain), error) for domain, error in failures]

    def _widens_a_case(self, program: ExportedProgram, point: Point) -> bool:
        shapes, new = self._declared.domain.shapes_at(point), premises_of(program)
        for index, case in enumerate(self.cases):
            old = case.premises
            base = old.assumed(case.exported, case.program).base
            if base.has(shapes) and old.cover(new) and self._agree(case, program, point):
                paths = [*old.other_paths, new.domain(program).within(base)]
                premises.amend(case.exported, other_paths=paths)
                self.cases[index] = case.again(self._arguments)
                return True
        return False

    def _agree(self, case: Prepared, program: ExportedProgram, point: Point) -> bool:
        """By proof. Only a size of 1, which changes the form of much, is also settled by trial."""
        call = self._declared.call_at(self._arguments, point)
        first, second = (
            Trace(call, each, tensor_inputs(each), Observations(), changes_state=False)
            for each in (case.exported, program)
        )
        may_run = 1 in case.sizes.domain.point_of([x.shape for x in call.tensors]).values()
        return equivalence.agree(first, second, self._arguments.tensors, may_run=may_run)

    def _add(self, new: Prepared) -> None:
        """A case that was narrow by chance gives way to one that has all of its sizes."""
        regions = [self._where(case.sizes.domain) for case in (new, *self.cases)]
        grid = Grid(
            self._declared.domain.ranges, self._declared.first, map(formula.all_of, regions)
        )
        wider, *masks = (grid.where(*each) for each in regions)
        kept = [x for x, mask in zip(self.cases, masks, strict=True) if (mask & ~wider).any()]
        self.cases = [*kept, new]

    def _untuned_if_empty(self, case: Prepared) -> Prepared:
        usual = self._declared.domain.point_of([each.tensor.shape for each in case.examples])
        return (
            replace(case, options=replace(case.options, level=0)) if 0 in usual.values() else case
        )

    def _where(self, domain: Domain) -> list[Formula]:
        return domain.within(self._declared.domain)


def _as_traced(declared: Declared, first: Prepared) -> Declared:
    """Sizes are one if an op needs them equal, but not if the model only asked whether they are."""
    apart = {
        str(symbol)
        for question in _asked(first)
        if question.is_models and question.condition.has(sympy.Eq)
        for symbol in question.condition.free_symbols
    }
    return declared.as_traced(first.sizes.domain, apart)


def _refuse_loop_over_a_size(declared: Declared, first: Prepared, names: list[str]) -> None:
    """A size that the model turns into a Python integer needs a case for each of its values."""
    line = next((each.line for each in _asked(first) if each.line), None)
    for name, source in declared.domain.sources.items():
        low, high = declared.domain.ranges[name]
        is_fixed = isinstance(first.sizes.domain.shapes[source.input][source.axis], int)
        if line and is_fixed and (high is None or high - max(low, 1) >= MOST_CASES):
            raise InputError(
                f"the dynamic shapes do not fit the model: it takes axis {source.axis} of "
                f"'{names[source.input]}' as a Python integer at {line}, as len() and range() do. "
                f"Use the size as it comes from shape, or declare at most {MOST_CASES} sizes"
            )


def _asked(case: Prepared) -> Iterator[questions.Question]:
    found = questions_on([node.meta["val"] for node in case.traced.inputs])
    return iter(found.asked if found else ())


def _gaps_of_program(case: Prepared, names: list[str]) -> Gaps:
    """A program cannot be traced down another branch. Only ranges with an end count as declared."""
    domain = replace(case.sizes.domain, ranges=case.premises.ranges, conditions=[])
    open_ended = {name for name, (_, high) in domain.ranges.items() if high is None}
    declared = Declared(domain, case.sizes.usual, open_ended)
    reason = "the program was exported under a condition that they do not meet. Compile the model"
    return Gaps(declared, names, [Gap([], reason)] if declared.is_owed else [])
