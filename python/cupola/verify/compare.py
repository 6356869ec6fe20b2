"""Compares a compiled module with eager PyTorch on the examples, for error and for time."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from cupola.base.float8 import comparable
from cupola.base.timing import Timing, measure_together
from cupola.base.torch_private import pytree
from cupola.capture.inputs import Arguments
from cupola.capture.isolation import trial_run
from cupola.module import CompiledModule
from cupola.runtime.interface import Interface
from cupola.runtime.side import Side

# Far above what rounding does to a deep network, and far below what a wrong kernel does.
_TOLERANCES = {torch.bfloat16: 0.2, torch.float16: 0.05, torch.float32: 1e-3}


@dataclass(frozen=True)
class Race:
    ours: Timing
    eager: Timing

    @property
    def ratio(self) -> float:
        return self.ours.time_us / self.eager.time_us


@dataclass(frozen=True)
class Referee:
    """Both sides start from the same inputs, state and random state, and leave them so."""

    eager: nn.Module
    arguments: Arguments
    interface: Interface

    def results(
        self,
        module: nn.Module,
        mode_for: Callable[[list[torch.Tensor]], AbstractContextManager[Any]] | None = None,
    ) -> list[Any]:
        """The leaves of one call's result, then the inputs and buffers that it writes to.

        `mode_for` is given those beforehand, and makes a mode for the call to run under.
        """
        with self._sides(module) as (side,), ExitStack() as modes:
            if mode_for:
                # A cast that autocast kept from such a call would serve the user's next one.
                torch.clear_autocast_cache()
                modes.callback(torch.clear_autocast_cache)
                modes.enter_context(warnings.catch_warnings(action="ignore"))  # Not the user's.
                modes.enter_context(torch.inference_mode())  # It shows a mode whole layers.
                modes.enter_context(mode_for([tensor for tensor, _ in side.written]))
            results: list[Any] = pytree.tree_map_only(torch.Tensor, comparable, side.results())
            if side.written:  # They are about to be wound back.
                results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
            return results

    def race(self, compiled: CompiledModule, *, careful: bool = False) -> Race:
        seconds, rounds = (0.05, 5) if careful else (0.025, 3)
        with self._sides(self.eager, compiled) as sides:
            calls = [side.repeatable() for side in sides]
            theirs, ours = measure_together(calls, [()], self.arguments.device, seconds, rounds)
        return Race(ours, theirs)

    @contextmanager
    def _sides(self, *modules: nn.Module) -> Iterator[list[Side]]:
        args, kwargs, device = self.arguments.args, self.arguments.kwargs, self.arguments.device
        sides = [Side(module, args, kwargs, self.interface) for module in modules]
        with trial_run(self.eager, device, self.interface.draws):
            try:
                yield sides
            finally:
                for side in sides:
                    side.restore(side.written)


def tolerance(dtypes: Collection[torch.dtype]) -> float:
    """A loose bound on the error, for where eager's own rounding cannot be measured."""
    return max(_TOLERANCES.get(dtype, 0) for dtype in (torch.float32, *dtypes))


def errors_of(
    actual: Sequence[Any], expected: Sequence[Any], *, finite_only: bool = False
) -> list[float]:
    """That of each pair of results. `finite_only` leaves out what either side has overflowed."""

    def error(a: Any, b: Any) -> float:
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            return 0.0
        if a.shape != b.shape:
            return math.inf
        a, b = a.to_dense(), b.to_dense()
        if finite_only:
            is_finite = a.isfinite() & b.isfinite()
            a, b = (x.masked_fill(~is_finite, 0) for x in (a, b))
        return error_of(a, b)

    return [error(a, b) for a, b in zip(actual, expected, strict=True)]


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 distance, or for integers and booleans the share of elements that differ."""
    if actual.shape != expected.shape or _kind(actual) != _kind(expected):
        return math.inf
    actual, expected = actual.to_dense(), expected.to_dense()
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if not expected.is_floating_point():
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
    actual, expected = actual.to(wide), expected.to(wide)
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    distance = _norm((actual - expected).masked_fill_(agree, 0))
    if not math.isfinite(distance):
        return math.inf
    return distance / (_norm(expected.nan_to_num(0, 0, 0)) or 1)


def _kind(x: torch.Tensor) -> object:
    """Floats of two widths can be compared."""
    return "float" if x.is_floating_point() else "complex" if x.is_complex() else x.dtype


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))
