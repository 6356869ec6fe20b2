"""Measures a scheme's error, and finds in PyTorch the layers that must stay in floats."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cupola.base.random_state import same_random_state
from cupola.base.torch_private import pytree
from cupola.build.build import Built, Prepared
from cupola.lower.scheme import Choice, Scheme
from cupola.module import CompiledModule
from cupola.quantize.calls import Inputs
from cupola.quantize.observe import blamed_on
from cupola.runtime.side import Side
from cupola.verify.compare import errors_of
from cupola.verify.simulation import simulate

_MARGIN = 0.97  # An engine's error is about that of its simulation.
_MOST_BUILDS = 3
# An error above this share of `max_error` is worth the time of a scale for each row, if that cuts
# it to the second share.
_SMALL_SHARE, _ROWS_GAIN = 0.5, 0.9
_MOST_TRIALS = 32  # Beyond this many, neighbouring layers are tried together.


class Gauge:
    """The distance from the unquantised program on some calls: that of the worst result.

    What a call writes counts only if it returns no tensor.
    """

    def __init__(self, prepared: Prepared, calls: Sequence[Inputs]) -> None:
        self._prepared, self._calls = prepared, [each.for_program(prepared) for each in calls]
        traced = prepared.traced
        self._count = len(traced.results) if traced.outputs() else None
        self._expected = []
        for given, inputs in zip(calls, self._calls, strict=True):
            with blamed_on(given.call):
                self._expected.append(self._simulated(Scheme(), inputs))

    def of_simulation(self, choices: Sequence[Choice]) -> float:
        return self._error(functools.partial(self._simulated, Scheme(choices))) if choices else 0

    def of_engine(self, module: CompiledModule) -> float:
        interface, device = module._executor.interface, self._prepared.arguments.device

        def results(inputs: Sequence[Tensor]) -> list[Any]:
            call = self._prepared.signature.example(inputs)
            side = Side(module, *call, interface)
            try:
                with torch.no_grad(), same_random_state(device, interface.draws):
                    found = side.results()[: self._count]
                return list(pytree.tree_map_only(Tensor, torch.clone, found))
            finally:
                side.restore(side.written)

        return self._error(results)

    def _simulated(self, scheme: Scheme, inputs: Sequence[Tensor]) -> list[Any]:
        return simulate(self._prepared, scheme, inputs)[: self._count]

    def _error(self, run: Callable[[Sequence[Tensor]], list[Any]]) -> float:
        errors = map(errors_of, map(run, self._calls), self._expected)
        pooled = (math.hypot(*each) / math.sqrt(len(each)) for each in zip(*errors, strict=True))
        return max(pooled, default=0)


def build_within(
    case: Prepared, choices: Sequence[Choice], calls: Sequence[Inputs], max_error: float | None
) -> tuple[Built, float, float]:
    """A build for which `max_error` holds, its error, and that of its simulation."""
    if not choices:
        return case.build(), 0, 0
    gauge, most = Gauge(case, calls), math.inf if max_error is None else max_error
    errors = {0: gauge.of_simulation(choices)}  # By how many are kept in floats.
    finer = _by_rows(choices) if errors[0] > _SMALL_SHARE * most else None
    if finer and (error := gauge.of_simulation(finer)) < _ROWS_GAIN * errors[0]:
        choices, errors = finer, {0: error}
    ranking = functools.cache(lambda: _by_sensitivity(choices, Gauge(case, calls[:1])))

    def without(count: int) -> list[Choice]:
        kept = set(ranking()[:count]) if count else set()
        return [choice for choice in choices if choice.name not in kept]

    def simulated(count: int) -> float:
        if count not in errors:
            errors[count] = gauge.of_simulation(without(count))
        return errors[count]

    count, total, aim = 0, len({choice.name for choice in choices}), _MARGIN * most
    for _ in range(_MOST_BUILDS):
        if simulated(count) > aim:  # The errors fall as the count rises.
            count = bisect.bisect_left(range(total), -aim, count + 1, key=lambda n: -simulated(n))
        if count == total:
            break
        built = replace(case, scheme=Scheme(without(count))).build()
        is_here = built.module._executor.device == str(case.arguments.device)
        error = gauge.of_engine(built.module) if is_here else simulated(count)
        if error <= most:
            return built, error, simulated(count)
        aim = _MARGIN * simulated(count) * most / error
        del built
    return case.build(), 0, 0


def _by_rows(choices: Sequence[Choice]) -> list[Choice] | None:
    """With a scale for each row of every INT8 product. None if they all have that."""

    def is_coarse(choice: Choice) -> bool:
        is_product = not any(form.is_convolution for form in choice.layers.values())
        return is_product and choice.activations == "int8" and choice.scale is not None

    finer = [replace(x, scale=None) if is_coarse(x) else x for x in choices]
    return finer if any(map(is_coarse, choices)) else None


def _by_sensitivity(choices: Sequence[Choice], gauge: Gauge) -> list[str]:
    """Their names, from the one that causes the most error when it alone is quantised.

    Those that are tried together share their error as their own `noise` says.
    """
    noises = {choice.name: choice.noise or 1 for choice in choices}
    names = list(noises)
    errors: dict[str, float] = {}
    size = math.ceil(len(names) / _MOST_TRIALS)
    for start in range(0, len(names), size):
        tried = names[start : start + size]
        error = gauge.of_simulation([choice for choice in choices if choice.name in tried])
        total = math.hypot(*(noises[name] for name in tried))
        errors |= {name: error * noises[name] / total for name in tried}
    return sorted(names, key=lambda name: (-errors[name], -noises[name]))
