"""Runs a compiled model on a flat list of tensors: its arguments, then its state."""

import functools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch

from cupola import _core
from cupola.base import memory
from cupola.errors import DeviceError, InputError
from cupola.runtime import cases
from cupola.runtime.divided import Divided
from cupola.runtime.interface import Interface, Run
from cupola.runtime.interpreter import Interpreter, Routine
from cupola.runtime.live import Live, Placement
from cupola.runtime.stretches import with_graphs
from cupola.runtime.trimming import has_counts, trimmed
from cupola.runtime.turns import Turns
from cupola.runtime.weights import Weights

# How an operator in a `torch.compile` graph finds its module.
EXECUTORS: weakref.WeakValueDictionary[str, "Executor"] = weakref.WeakValueDictionary()


class AssumptionError(InputError):
    """An engine's rewrites assumed what is not true of new weights."""


class Executor:
    """One engine, or a routine of several with PyTorch in between; or several such `cases`.

    Attributes:
        stored: The weights that the routine itself reads.
        live: The weights that it reads from the model's own tensors, and holds no copy of.
        device: None if the engines are for a GPU that is absent.
        binder: Finds the dynamic sizes of a call.
        cases: Those of the model, if the engines are on a device.
        run: Gives the outputs. It checks all but the interface's conditions.
    """

    def __init__(
        self,
        engines: Sequence[_core.Engine],
        interface: Interface,
        routine: Routine | None,
        stored: Mapping[str, torch.Tensor],
        device: str | None,
        live: Live | None = None,
    ) -> None:
        self.engines = list(engines)
        self.interface = interface
        self.routine = routine
        self.device = device
        self.live = live = live or Live()
        placement = Placement(device or "cpu")
        self.stored = {
            name: placement.for_pytorch(live.tensors[name])
            if name in live.tensors
            else memory.own_copy(x, device or "cpu", x.stride())
            for name, x in stored.items()
        }
        self.binder = engines[0].size_binder if routine is None else interface.size_binder()
        self.cases: list[Placed] = []
        self.run: Run = self._refuse_absent
        self._turns: Turns | None = None
        if device is not None:
            place = torch.device(device)
            self.cases = [
                Placed(case, self.stored, place, live, placement)
                for case in cases.split(engines, interface, routine)
            ]
            self.run = cases.switch(interface, [case.run for case in self.cases])
            self._turns = self.cases[0].turns
            if interface.cases:
                self._turns = Turns(place, bool(interface.state))
                self.run = functools.partial(self._turns.call, self.run)
        self.run = placement.before(self.run)

    def case_for(self, tensors: Sequence[torch.Tensor]) -> "Placed":
        shapes = [each.shape for each in tensors[: len(self.interface.input_dtypes)]]
        return self.cases[self.interface.chooser()(*shapes)[0] if self.interface.cases else 0]

    @functools.cached_property
    def run_checked(self) -> Run:
        """Checks the conditions too."""
        return self.run if self.interface.cases else self.interface.checked(self.run, self.binder)

    def needs(self) -> dict[str, tuple[torch.dtype, Sequence[int]]]:
        """The dtype and shape of each weight that comes from the `state_dict`."""
        needs: dict[str, tuple[torch.dtype, Sequence[int]]] = {
            name: (getattr(torch, dtype), shape)
            for engine in self.engines
            for name, (dtype, shape) in engine.state_keys.items()
        }
        keyed = self.stored.keys() & self.interface.state_keys.keys()
        return needs | {name: (self.stored[name].dtype, self.stored[name].shape) for name in keyed}

    def refit(self, weights: Weights, state: Mapping[str, torch.Tensor]) -> None:
        """Takes new weights in place: all of them, or on an error none.

        Those of `state` that `weights` has are set in the same step.

        Raises:
            AssumptionError: Only `copy` can take these weights.
        """
        if self.live:
            raise InputError("this engine reads its model's own weights: load them into the model")
        try:
            folded = [engine.fold(weights) for engine in self.engines]
        except InputError as error:
            raise AssumptionError(str(error)) from None

        def change() -> None:
            for engine, each in zip(self.engines, folded, strict=True):
                engine.refit(each)
            for name, tensor in (*self.stored.items(), *state.items()):
                if name in weights:
                    tensor.data.copy_(weights[name])

        if self._turns:
            self._turns.between_calls(change)
        else:
            change()

    def copy(self, weights: Weights | None = None) -> "Executor":
        """One with weights of its own, which are `weights` if given.

        It has the same plans, but for an engine that assumed what is not true of those.
        """
        pool = _core.WeightPool() if self.interface.cases else None
        if weights is None and self.live:
            tensors = self.live.tensors.items()
            weights = {name: memory.dense(memory.as_reals(x), "cpu") for name, x in tensors}
            engines = [x.copy(x.fold(weights), pool) for x in self.engines]
            return Executor(engines, self.interface, self.routine, self.stored, self.device)
        engines = [_holding(weights, x, pool) for x in self.engines]
        stored = {
            name: memory.own_copy(weights[name], "cpu", x.stride())
            if weights is not None and name in weights
            else x
            for name, x in self.stored.items()
        }
        return Executor(engines, self.interface, self.routine, stored, self.device)

    def twin(self) -> "Executor":
        """One on the same engines, with scratch memory of its own."""
        return self.reader()(self.live.tensors)

    def reader(self) -> Callable[[Mapping[str, torch.Tensor]], "Executor"]:
        """Makes executors of these engines for other live tensors. It keeps none of these alive."""
        plan = self.engines, self.interface, self.routine
        device, orders = self.device, self.live.orders
        own = {name: x for name, x in self.stored.items() if name not in self.live.tensors}
        lent = self.stored.keys() - own.keys()

        def read(tensors: Mapping[str, torch.Tensor]) -> Executor:
            stored = own | {name: tensors[name] for name in lent}
            return Executor(*plan, stored, device, Live(tensors, orders))

        return read

    def as_live(self, tensors: Mapping[str, torch.Tensor]) -> "Executor":
        """The inverse of `copy`, for a copy of an executor that had live weights."""
        live, device = Live.of(tensors), str(self.device)
        engines = [live.lend_to(engine, device) for engine in self.engines]
        return Executor(engines, self.interface, self.routine, self.stored, device, live)

    def _refuse_absent(self, *_: object) -> NoReturn:
        targets = [json.loads(x.describe())["target"]["architecture"] for x in self.engines[:1]]
        raise DeviceError(
            f"this engine was built for {''.join(targets) or 'a GPU'} and is on no device: write "
            "it with cupola.save, and cupola.load it on a machine that has such a GPU"
        )


class Placed:
    """A case on its device.

    Attributes:
        stored: The weights that its routine reads, by the names that it knows.
        runners: One for each engine.
        turns: None for a lone engine, whose calls the core keeps in order.
    """

    def __init__(
        self,
        case: cases.Case[_core.Engine],
        stored: Mapping[str, torch.Tensor],
        device: torch.device,
        live: Live,
        placement: Placement,
    ) -> None:
        interface = self.interface = case.interface
        routine = self.routine = case.routine
        names = case.stored
        self.stored = stored if names is None else {own: stored[x] for own, x in names.items()}
        self.turns: Turns | None = None
        if routine is None:
            outputs = [*interface.output_dtypes, *["int64"] * has_counts(interface)]
            self.runners = [_runner(case.engines[0], outputs, live, placement)]
            self.run = trimmed(self.runners[0].__call__, interface)  # Bound once, not on each call.
            return
        dtypes = [list(step["results"].values()) for step in routine["steps"] if "engine" in step]
        self.runners = [
            _runner(*x, live, placement) for x in zip(case.engines, dtypes, strict=True)
        ]
        interpreter = Interpreter([x.__call__ for x in self.runners], self.stored, device)
        if device.type == "cuda":
            steps = with_graphs(routine, interpreter, case.engines, self.runners)
        else:
            steps = interpreter.prepare(routine)
        divided = Divided(steps, interface, interface.size_binder(), device)
        self.run, self.turns = divided.run, divided.turns


def _holding(
    weights: Weights | None, engine: _core.Engine, pool: _core.WeightPool | None
) -> _core.Engine:
    if weights is None:
        return engine.copy(None, pool)
    try:
        return engine.copy(engine.fold(weights), pool)
    except InputError:
        if (rebuilt := engine.rebuilt(weights)) is None:
            raise
        return rebuilt.copy(None, pool) if pool else rebuilt


def _runner(
    engine: _core.Engine, output_dtypes: Sequence[str], live: Live, placement: Placement
) -> _core.Runner:
    with torch.inference_mode(False):
        *outputs, scratch = (
            torch.empty(0, dtype=getattr(torch, name), device=engine.device)
            for name in (*output_dtypes, "uint8")
        )
    weights = [
        placement.for_engine(live.tensors[x], live.orders.get(x)) for x in engine.live_weights
    ]
    return _core.Runner(engine, outputs, scratch, weights)
