"""Measures a scheme's error, and finds the layers to keep in floats. It builds nothing."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupola.base.torch_private import pytree
from cupola.build.build import Prepared
from cupola.lower.scheme import Choice, Scheme
from cupola.module import CompiledModule
from cupola.quantize.calls import Inputs
from cupola.quantize.observe import blamed_on
from cupola.runtime.side import Side
from cupola.verify.compare import errors_of
from cupola.verify.simulation import simulate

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
        def results(inputs: Sequence[Tensor]) -> list[Any]:
            call = self._prepared.signature.example(inputs)
            side = Side(module, *call, module._executor.interface)
            try:
                with torch.no_grad():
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


def by_sensitivity(choices: Sequence[Choice], gauge: Gauge) -> list[str]:
    """Their names, from the one that causes the most error when it alone is quantised.

    Those that are tried together share their error as their own `noise` says.
    """
    noises = {choice.name: choice.noise or 1 for choice in choices}
    names, errors = list(noises), {}
    size = math.ceil(len(names) / _MOST_TRIALS)
    for start in range(0, len(names), size):
        tried = names[start : start + size]
        error = gauge.of_simulation([choice for choice in choices if choice.name in tried])
        total = math.hypot(*(noises[name] for name in tried))
        errors |= {name: error * noises[name] / total for name in tried}
    return sorted(names, key=lambda name: (-errors[name], -noises[name]))


def fewest(count: int, least: int, holds: Callable[[int], bool]) -> int:
    """How many to keep, from `least` on. It `holds` if all `count` are kept."""
    return bisect.bisect_left(range(count), True, least, key=holds)
