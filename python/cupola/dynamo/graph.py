"""One of Dynamo's graphs, with an engine for each kind of call that reaches it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from cupola.base import formula, layout, locks, memory
from cupola.dynamo import aliases
from cupola.dynamo.arguments import Roles
from cupola.dynamo.gradients import Gradients
from cupola.dynamo.instances import FrozenInstances, Instances, LiveInstances, ThawError
from cupola.errors import InputError, UnsupportedError
from cupola.module import CompiledModule
from cupola.runtime.divided import solve_sizes
from cupola.runtime.executor import Executor

_MOST_VARIANTS = 8
_MOST_KEYS = 1024

_Call = Callable[[Sequence[Any]], Any]


class _MemoryLayoutError(Exception):
    """A call writes to one of two views of a tensor, or has strides that change what it does."""

    def __init__(self, reason: InputError) -> None:
        self.reason = reason


class CompiledGraph:
    """Export may assume more of the sizes than Dynamo did, so a graph may need several variants.

    `compile` is `cupola.compile` with its options. With `freeze` the engines hold copies of the
    weights. With `gives_way`, a graph that `compile` refuses runs in PyTorch.
    """

    def __init__(
        self,
        source: fx.GraphModule,
        compile: Callable[..., CompiledModule],
        *,
        freeze: bool,
        gives_way: bool,
    ) -> None:
        self._source = source
        self._compile = compile
        self._gives_way = gives_way
        self._results, self._finish = aliases.separate(source.graph)
        self._gradients = Gradients(source.graph)
        self._freeze = freeze
        self._thawed: set[int] = set()
        self._lock = locks.lock()
        self._roles: Roles | None = None
        self._variants: list[_Variant] = []
        self._calls: dict[object, _Call] = {}
        self._is_given_up = False

    def run(self, *arguments: Any) -> Any:
        call = self._calls.get(self._key(arguments)) or self._choose(arguments)
        try:
            return call(arguments)
        except _MemoryLayoutError as error:
            self._give_way(error.reason)
            return self._run_in_pytorch(arguments)
        except ThawError as thaw:
            with self._lock:
                self._thawed |= thaw.positions
                self._roles, self._variants, self._calls = None, [], {}
        return self.run(*arguments)

    def _key(self, arguments: Sequence[Any]) -> object:
        roles = self._roles
        return roles.key(arguments) if roles is not None and roles.varies else None

    def _choose(self, arguments: Sequence[Any]) -> _Call:
        with self._lock:
            try:
                call = self._variant_for(arguments)
            except (InputError, UnsupportedError) as error:
                self._give_way(error)
                self._is_given_up = True
                call = self._run_in_pytorch
            if len(self._calls) >= _MOST_KEYS:
                self._calls.clear()
            self._calls[self._key(arguments)] = call
            return call

    def _variant_for(self, arguments: Sequence[Any]) -> _Call:
        for variant in self._variants:
            if variant.fits(arguments):
                return variant.run
        if self._is_given_up:
            return self._run_in_pytorch
        if len(self._variants) == _MOST_VARIANTS:
            raise UnsupportedError(
                f"it has been compiled for {_MOST_VARIANTS} values of its numbers or sizes: pass "
                "a number that varies as a tensor"
            )
        if self._freeze and self._roles is None:  # These count no writes.
            tensors = ((i, x) for i, x in enumerate(arguments) if isinstance(x, torch.Tensor))
            self._thawed |= {index for index, tensor in tensors if tensor.is_inference()}
        roles = self._roles = self._roles or Roles(self._source, arguments, self._thawed)
        compiled = self._compile(
            roles.model(arguments, self._results),
            roles.inputs(arguments),
            dynamic_shapes=roles.dynamic_shapes(),
            _live=[] if self._freeze else [arguments[index] for index in roles.weights],
        )
        kind = FrozenInstances if self._freeze else LiveInstances
        written = [roles.tensors[index] for index in compiled._executor.interface.written]
        finish = self._gradients.forbidding(self._finish, self._results, written)
        self._variants.append(_Variant(roles, compiled._executor, kind, arguments, finish))
        return self._variants[-1].run

    def _give_way(self, reason: Exception) -> None:
        if not self._gives_way:
            raise reason
        warnings.warn(f"A graph runs in PyTorch, outside the engine: {reason}", stacklevel=2)

    def _run_in_pytorch(self, arguments: Sequence[Any]) -> Any:
        return self._source.forward(*arguments)


class _Variant:
    """A plan. The buffers that it writes to are the model's own."""

    def __init__(
        self,
        roles: Roles,
        executor: Executor,
        kind: type[Instances],
        arguments: Sequence[Any],
        finish: aliases.Finish,
    ) -> None:
        self._roles = roles
        self._interface = executor.interface
        self._finish = finish
        self._constants = roles.constants(arguments)
        positions = {roles.name(index): index for index in roles.weights}
        self._state = [positions.pop(name) for name in executor.interface.state]
        self._binder, self._home = executor.binder, torch.device(str(executor.device))
        self._instances = kind(executor, positions, arguments)

    def fits(self, arguments: Sequence[Any]) -> bool:
        types = [(x.shape, x.dtype, x.device) for x in self._roles.inputs(arguments)]
        try:
            sizes = solve_sizes(self._interface, self._binder, self._home, *types) if types else {}
        except InputError:
            return False
        is_allowed = formula.all_hold(self._interface.conditions, sizes)
        return is_allowed and self._roles.constants(arguments) == self._constants

    def run(self, arguments: Sequence[Any]) -> Any:
        run, pack = self._instances.engine_for(arguments)
        tensors = self._roles.inputs(arguments) + [arguments[index] for index in self._state]
        try:
            return self._finish(pack(run(*tensors)), arguments)
        except InputError as error:
            written, layouts = self._interface.all_written(), self._interface.layouts
            is_misfit = any(
                not layout.fits(x, tensors[i].shape, tensors[i].stride()) for i, x in layouts
            )
            if is_misfit or memory.find_overlap(tensors, written):
                raise _MemoryLayoutError(error) from None
            raise
