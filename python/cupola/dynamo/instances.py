"""A way to run one plan for each set of parameter tensors that reaches it.

Dynamo passes parameters as arguments, and reuses a graph for every instance of a class.
"""

import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from cupola import _core
from cupola.base import locks, subclasses
from cupola.base.torch_private import version_of
from cupola.errors import InputError
from cupola.runtime import weights
from cupola.runtime.executor import Executor
from cupola.runtime.interface import Pack
from cupola.runtime.live import one_of_each

# A tensor that changes before this many calls in a row is no weight.
_RESTLESS = 3

_Engine = tuple[Callable[..., Any], Pack]
_Tensors = Mapping[str, torch.Tensor]


class ThawError(Exception):
    """The arguments at `positions` cannot be weights, and must become inputs."""

    def __init__(self, positions: set[int]) -> None:
        self.positions = positions


class _Instance:
    """An engine, and the tensors that it stands for. `forget` is called when one of them dies.

    `executor` is None unless it holds the weights, as it would keep live ones in memory.
    """

    def __init__(
        self,
        executor: Executor,
        tensors: Sequence[torch.Tensor],
        forget: Callable[..., object],
        is_frozen: bool,
    ) -> None:
        self.executor = executor if is_frozen else None
        self.engine = executor.interface.wrap(executor.run, executor.binder)
        self.watch = _core.TensorWatch(tensors, counts_writes=is_frozen)
        self.stamps = _stamps(tensors, is_frozen)
        self.changes_in_a_row = 0
        self._references = [weakref.ref(tensor, forget) for tensor in tensors]


class Instances(ABC):
    is_frozen: ClassVar[bool]

    def __init__(
        self, executor: Executor, positions: Mapping[str, int], arguments: Sequence[Any]
    ) -> None:
        """`executor` was built for the weights at `positions` of `arguments`."""
        plain = {
            inner: index
            for name, index in positions.items()
            for inner in subclasses.unwrapped({name: arguments[index]})
        }
        self._names, self._positions = list(plain), list(plain.values())
        self._pick: Callable[[Sequence[Any]], Sequence[torch.Tensor]] = (
            operator.itemgetter(*self._positions)
            if len(positions) > 1 and plain == positions
            else lambda arguments: [
                inner
                for i in positions.values()
                for inner in subclasses.inner_tensors(arguments[i])
            ]
        )
        self._lock = locks.lock()
        self._instances: dict[tuple[int, ...], _Instance] = {}
        # It outlives its tensors, and so keeps the plan for the next instance.
        self._last = self._add(executor, self._pick(arguments))

    def engine_for(self, arguments: Sequence[Any]) -> _Engine:
        tensors, instance = self._pick(arguments), self._last
        if instance.watch.matches(tensors):
            instance.changes_in_a_row = 0
            return instance.engine
        with self._lock:
            self._last = self._find(tensors)
            return self._last.engine

    @abstractmethod
    def _follow(self, known: _Instance | None, tensors: _Tensors) -> Executor:
        """An executor for tensors that have changed since they were `known`, or are new."""

    def _find(self, tensors: Sequence[torch.Tensor]) -> _Instance:
        known = self._instances.get(tuple(map(id, tensors)))
        if known is not None and known.watch.matches(tensors):
            known.changes_in_a_row = 0
            return known
        self._thaw_if([self.is_frozen and tensor.is_inference() for tensor in tensors])
        changes = 0 if known is None else known.changes_in_a_row + 1
        if known is not None and changes == _RESTLESS:
            self._thaw_if(list(map(operator.ne, known.stamps, _stamps(tensors, self.is_frozen))))
        try:
            executor = self._follow(known, dict(zip(self._names, tensors, strict=True)))
        except InputError:  # The plan counts on their values, or on their being tied.
            self._thaw_if([not isinstance(tensor, nn.Parameter) for tensor in tensors])
            raise ThawError(set(self._positions)) from None
        instance = self._add(executor, tensors)
        instance.changes_in_a_row = changes
        return instance

    def _add(self, executor: Executor, tensors: Sequence[torch.Tensor]) -> _Instance:
        key, instances = tuple(map(id, tensors)), self._instances
        instance = _Instance(executor, tensors, lambda _: instances.pop(key, None), self.is_frozen)
        instances[key] = instance
        return instance

    def _thaw_if(self, marks: Sequence[bool]) -> None:
        if any(marks):
            raise ThawError({x for x, mark in zip(self._positions, marks, strict=True) if mark})


class LiveInstances(Instances):
    """Each reads its tensors where they lie, so only a move is a change."""

    is_frozen = False

    def __init__(
        self, executor: Executor, positions: Mapping[str, int], arguments: Sequence[Any]
    ) -> None:
        super().__init__(executor, positions, arguments)
        self._keys = {name: executor.interface.state_keys[name] for name in executor.live.tensors}
        self._reading = executor.reader()

    def _follow(self, known: _Instance | None, tensors: _Tensors) -> Executor:
        tied = {name: [tensors[key] for key in keys] for name, keys in self._keys.items()}
        return self._reading(one_of_each(tied))


class FrozenInstances(Instances):
    """Each holds a folded copy of its tensors, which follows the writes that PyTorch counts."""

    is_frozen = True

    def _follow(self, known: _Instance | None, tensors: _Tensors) -> Executor:
        executor = (known or self._last).executor
        assert executor is not None
        values = weights.select(tensors, executor.needs(), executor.interface.state_keys)
        if known is None:
            return executor.copy(values)
        executor.refit(values, {})
        return executor


def _stamps(tensors: Sequence[torch.Tensor], is_frozen: bool) -> list[tuple[int, int]]:
    return [(x.data_ptr(), version_of(x) if is_frozen else 0) for x in tensors]
