"""Decides whether a compiled module is right: on the examples, and at the ends of its ranges."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx

from cupola.build.build import Built
from cupola.capture.triton_kernels import launches_on_integers
from cupola.errors import DeviceError, InputError
from cupola.lower.registry import ANNOTATIONS
from cupola.lower.scheme import Scheme
from cupola.module import CompiledModule
from cupola.verify.compare import Referee
from cupola.verify.corners import corners
from cupola.verify.simulation import SimulatingReferee, simulate
from cupola.verify.trial import Fault, Trial

_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


@dataclass(frozen=True)
class Verdict:
    """`distance` is from eager, on the examples. `trial` is the one that found `fault`."""

    distance: float
    fault: Fault | None
    trial: Trial


class Judge:
    """Its trials serve every build of the model that `built` is one of, with that one's scheme.

    A quantised build is held to its simulation, and the program that is simulated to the model.
    """

    def __init__(self, built: Built, referee: Referee, call: str = "on the examples") -> None:
        self._of_capture = None
        if (prepared := built.prepared).scheme.choices:
            trial = Trial(referee, built, call)
            plain = simulate(prepared, Scheme(), [each.tensor for each in prepared.examples])
            if (found := Verdict(*trial.weigh(plain), trial)).fault:
                self._of_capture = found
            referee = SimulatingReferee(**vars(referee), prepared=prepared)
        self._built, self._referee = built, referee
        self._usual = Trial(referee, built, call)

    def __call__(self, compiled: CompiledModule) -> Verdict:
        if self._of_capture:
            return self._of_capture
        distance, fault = self._usual.judge(compiled)
        if fault is None and self._corners:
            twin = _twin(compiled)
            for trial in self._corners:
                with contextlib.suppress(*_OUT_OF_MEMORY):
                    if fault := trial.judge(twin)[1]:
                        return Verdict(distance, fault, trial)
        return Verdict(distance, fault, self._usual)

    @functools.cached_property
    def _corners(self) -> list[Trial]:
        return list(self._valid_corners()) if self._built.prepared.sizes.ranges else []

    def _valid_corners(self) -> Iterator[Trial]:
        """Those that the engine and the model both take."""
        for words, arguments in corners(self._built.prepared):
            referee = replace(self._referee, arguments=arguments)
            with contextlib.suppress(InputError, *_OUT_OF_MEMORY):
                if may_run_eagerly(self._built, referee, self._referee):
                    yield Trial(referee, self._built, words)


def may_run_eagerly(built: Built, made_up: Referee, then: Referee) -> bool:
    """Whether a call that was made up has no index that is out of range.

    On a GPU, eager would ruin the process over one, so the engine must see every index first. There
    it is the next call that tells, which is `then`'s.
    """
    prepared, twin = built.prepared, _twin(built.module)
    left = set(prepared.traced.body).difference(built.in_engines)
    device, is_divided = prepared.arguments.device, twin._executor.routine is not None
    if device.type == "cuda" and is_divided and any(map(_may_index, left)):
        return False
    if any(map(launches_on_integers, built.in_engines)):
        return False
    try:
        try:
            made_up.results(twin)
        finally:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
                then.results(twin)
    except (IndexError, InputError, DeviceError):
        return False
    return True


def _twin(compiled: CompiledModule) -> CompiledModule:
    """On the same engines, so that the memory of a large call is not left with the user's."""
    return CompiledModule(compiled._executor.twin(), compiled._state(), compiled.report)


def _may_index(node: fx.Node) -> bool:
    """Whether an op takes a tensor of integers or booleans, on which it may assert."""
    values = (each.meta.get("val") for each in node.all_input_nodes)
    runs = node.target not in ANNOTATIONS and not isinstance(node.meta.get("val"), torch.SymInt)
    return runs and any(
        isinstance(x, torch.Tensor) and not (x.is_floating_point() or x.is_complex())
        for x in values
    )
