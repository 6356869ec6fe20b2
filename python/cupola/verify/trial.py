"""Tells rounding from a fault, on one call. docs/report.md gives the rule and its reasons."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from cupola.build.build import Built
from cupola.errors import InputError
from cupola.module import CompiledModule
from cupola.options import TF32
from cupola.verify.compare import Referee, errors_of, tolerance
from cupola.verify.rounding import Shaken, grain, widened

_LEAST_BOUND = 1e-4  # Long float32 sums differ by a tenth of this when their order does.
_TIMES_EAGER = 8  # Healthy networks with folded batch norms come near 3.
_TIMES_SHAKEN = 2
_SHAKEN_RUNS = 8  # Enough that the largest is a fair estimate even for a single number.


@dataclass(frozen=True)
class Fault:
    """An output's error, and the most that rounding explains. `call` says on which arguments."""

    error: float
    bound: float
    call: str

    def __str__(self) -> str:
        return (
            f"{self.call}, the engine's result differs from PyTorch's by {self.error:.2g}, where "
            f"rounding explains at most {self.bound:.2g}"
        )


class Trial:
    """Holds eager's results for one call, and as much evidence on their rounding as was needed.

    `built` is any build of the model: only its dtypes count.
    """

    def __init__(self, referee: Referee, built: Built, call: str) -> None:
        self.referee, self._call = referee, call
        self._dtypes, self._narrow = built.dtypes, built.narrow
        self._coarsest = max((x for x in built.dtypes if x.is_floating_point), key=grain)
        self.floor = max(grain(self._coarsest), _LEAST_BOUND)
        try:
            self._expected = referee.results(referee.eager)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(f"the model itself fails on these inputs: {error}") from error
        self._spreads: list[list[float]] = []

    def judge(self, compiled: CompiledModule) -> tuple[float, Fault | None]:
        """The worst output's distance from eager, and the worst fault if there is one."""
        return self.weigh(self.referee.results(compiled))

    def weigh(self, actual: list[Any]) -> tuple[float, Fault | None]:
        """The same for results that are at hand."""
        distances = errors_of(actual, self._expected)
        errors, bounds = distances, [self.floor] * len(distances)
        evidence = self._evidence(actual, distances)
        while faults := [(e, b) for e, b in zip(errors, bounds, strict=True) if e > b]:
            if (more := next(evidence, None)) is None:
                return max(distances), Fault(*max(faults), self._call)
            errors, bounds = list(map(min, errors, more[0])), list(map(max, bounds, more[1]))
        return max(distances, default=0.0), None

    def _evidence(
        self, actual: list[Any], distances: list[float]
    ) -> Iterator[tuple[list[float], list[float]]]:
        """Each output's error and its bound, by one more measure at a time."""
        if self._wide is not None:
            truth = list(map(_truth_for, actual, self._expected, self._wide))
            own = errors_of(self._expected, self._wide, finite_only=True)
            yield errors_of(actual, truth), [_TIMES_EAGER * each for each in own]
        for run in range(_SHAKEN_RUNS):
            if run == len(self._spreads):
                self._spreads.append(self._spread(run))
            yield distances, [_TIMES_SHAKEN * each for each in self._spreads[run]]

    @functools.cached_property
    def _wide(self) -> list[Any] | None:
        """Eager's results in a wider dtype. None if memory, or a kernel for that, is lacking."""
        dtype = torch.float64 if self._coarsest == torch.float32 else torch.float32
        tf32 = TF32.of_pytorch() if self.referee.arguments.device.type == "cuda" else TF32()
        with contextlib.suppress(Exception):
            model = self.referee.eager
            wide = self.referee.results(model, lambda x: widened(model, dtype, x, tf32))
            return wide if len(wide) == len(self._expected) else None
        return None

    def _spread(self, seed: int) -> list[float]:
        """How far each of eager's results moves when its rounding is made worse."""
        mode = Shaken(self._narrow, self.referee.arguments.device, seed)
        try:
            shaken = self.referee.results(self.referee.eager, lambda _: mode)
            spread = errors_of(shaken, self._expected, finite_only=True)
        except Exception:  # The model does not run under a mode, or memory is short.
            return [tolerance(self._dtypes) / _TIMES_SHAKEN] * len(self._expected)
        return spread if mode.is_defined else [math.inf] * len(spread)


def _truth_for(actual: Any, eager: Any, wide: Any) -> Any:
    """The wide result, but with the infinities and NaN that the engine shares with eager."""
    if not all(
        isinstance(x, torch.Tensor) and x.shape == eager.shape for x in (eager, actual, wide)
    ):
        return wide
    actual, eager, wide = actual.to_dense(), eager.to_dense(), wide.to_dense()
    return wide.where(actual.isfinite() | eager.isfinite(), eager.to(wide.dtype))
