"""Finds the Python state that a model can reach, to see what a call changes and to change it back.

The walk follows containers and submodules. From `forward` and the hooks it also follows closures,
and the attributes, globals and methods that their code mentions by name. It stops at the code of
installed packages that none of the model's classes come from, whose state is their own.
"""

import argparse
import collections
import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from cupola.base.torch_private import MODULE_TABLES, forward_hooks_of
from cupola.capture import holders
from cupola.capture.holders import ABSENT, Holder
from cupola.capture.unknown import Unknown

_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "triton"})
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, nn.Parameter})
# The libraries' classes whose instances hold what the user put there.
_RECORDS = (
    *(nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_CONTAINERS = (dict, *holders.COLLECTIONS, torch.Tensor, numpy.ndarray, *_GENERATORS)
_TABLES: dict[type, type[Holder]] = {
    dict: holders.Mapping,
    collections.OrderedDict: holders.Mapping,
    set: holders.Set,
}
_IMPLICIT_CALLS = ("forward", "__call__", "__getitem__", "__setitem__", "__next__", "__enter__")
# Other threads draw from these, so they are never put back.
SHARED_GENERATORS: dict[Any, Any] = {
    random: random.random.__self__,  # type: ignore[attr-defined]
    numpy.random: numpy.random.rand.__self__,  # type: ignore[attr-defined]
}
_MEMOISED = type(functools.cache(print))
_CELL = vars(types.CellType)["cell_contents"]
_LARGEST_ARRAY = 2**26  # In bytes. A larger one is taken for a data set.


def is_library(module: object) -> bool:
    """Whether the module of this name is no part of any model."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_models_frame(frame: types.FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


class Substitute:
    """Something that a trial run puts in the model's way. The walk sees all that one holds."""


@dataclass(frozen=True)
class Change:
    """One variable has another value, or with no `key`, a container has other contents."""

    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.holder.name if self.key is None else self.holder.name_of(self.key)


class Snapshot:
    """What `model` and some `others`, by name, reach now.

    Attributes:
        tensors: The real ones among that, but for parameters. Their values are not kept.
        own_tensors: Those of them that the model's attributes lead to.
    """

    def __init__(self, model: object, others: Mapping[str, object]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.own_tensors: list[torch.Tensor] = []
        self._holders: list[Holder] = []
        # Each module has a dozen empty tables. They get holders only once they are filled.
        self._empty: list[tuple[Any, Holder, str]] = []
        self._memoised: list[tuple[Any, int]] = []
        self._seen: dict[int, object] = {}
        self._packages = _packages_of(model)
        self._mentioned = set(_IMPLICIT_CALLS)
        self._unmentioned = collections.defaultdict[str, list[tuple[str, object, bool]]](list)
        # What is the model's own goes first, and so gets its name from there.
        self._own = collections.deque([("", model)])
        self._outside = collections.deque(others.items())
        while self._own or self._outside:
            is_own = bool(self._own)
            name, value = (self._own or self._outside).popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, name, is_own)

    def entries(self) -> dict[int, holders.Entries]:
        """What each container held, and each instance's `__dict__`, by its `id`."""
        empty: dict[int, holders.Entries] = {id(table): {} for table, *_ in self._empty}
        return empty | {id(holder.owner): holder.saved for holder in self._holders}

    def own_containers(self) -> list[object]:
        """The containers and each instance's `__dict__` that the model's attributes lead to."""
        empty = [table for table, parent, _ in self._empty if parent.is_own]
        return empty + [holder.owner for holder in self._holders if holder.is_own]

    def changes(self) -> list[Change]:
        found = []
        for holder in (*self._holders, *self._filled()):
            old, new = holder.saved, holder.read()
            if not holder.differs(new):
                continue
            if not holder.has_names and (old.keys() != new.keys() or not _is_table(holder)):
                found.append(Change(holder, None, old, new))
                continue
            pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
            found += [Change(holder, *pair) for pair in pairs if pair[1] is not pair[2]]
        return found

    def restore(self) -> None:
        """All goes back together, since a flag may say what a container holds."""
        for holder in (*self._holders, *self._filled()):
            if holder.differs(holder.read()):
                holder.write(holder.saved)
        for function, misses in self._memoised:  # It may have kept one of export's fake tensors.
            if function.cache_info().misses != misses:
                function.cache_clear()

    def replace(
        self, stand_in: Callable[[object], Callable[[str], object] | None]
    ) -> Callable[[], None]:
        """Puts other values in place. For each, `stand_in` gives a function of the place's name.

        The result takes out those that are still there, and leaves any other change.
        """
        placed = []
        for holder in self._holders:
            if not isinstance(holder, holders.Opaque):
                makers = {key: make for key, x in holder.saved.items() if (make := stand_in(x))}
                if makers:
                    new = {key: make(holder.name_of(key)) for key, make in makers.items()}
                    holder.write(holder.read() | new)
                    placed.append((holder, new))

        def undo() -> None:
            for holder, new in placed:
                now = holder.read()
                holder.write(now | {x: holder.saved[x] for x in new if now.get(x) is new[x]})

        return undo

    def _filled(self) -> Iterator[Holder]:
        for table, parent, key in self._empty:
            if table:
                holder = _TABLES[type(table)](table, parent.name_of(key), parent.is_own)
                holder.saved = {}
                yield holder

    def _visit(self, value: Any, name: str, is_own: bool) -> None:
        cls = type(value)
        if cls is types.FunctionType:
            self._visit_function(value)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif issubclass(cls, dict):
            self._hold(holders.Mapping(value, name, is_own))
        elif issubclass(cls, list | collections.deque | bytearray):
            self._hold(holders.Sequence(value, name, is_own))
        elif issubclass(cls, set):
            self._hold(holders.Set(value, name, is_own))
        elif issubclass(cls, tuple):
            self._follow(lambda index: f"{name}[{index}]", enumerate(value), is_own)
        elif cls is torch.Tensor:
            self.tensors.append(value)
            self.own_tensors += [value] if is_own else []
        elif cls is numpy.ndarray:
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self._holders.append(holders.Array(value, name, is_own))
        elif issubclass(cls, _GENERATORS) and not issubclass(cls, random.SystemRandom):
            if value not in SHARED_GENERATORS.values():
                self._holders.append(holders.Generator(value, name, is_own))
        else:
            self._follow(lambda _: name, enumerate(_parts_of_callable(value)), False)
            if cls is _MEMOISED and not is_library(getattr(value, "__module__", None)):
                self._memoised.append((value, value.cache_info().misses))
        if issubclass(cls, _RECORDS) or not is_library(cls.__module__):
            self._visit_instance(value, name, is_own)

    def _visit_instance(self, value: Any, name: str, is_own: bool) -> None:
        cls = type(value)
        if issubclass(cls, type | types.ModuleType | torch.Tensor | Unknown):
            return
        if not is_own and not issubclass(cls, _RECORDS) and self._is_foreign(cls.__module__):
            return
        self._outside.append(("", cls))
        if slots := _slots_of(cls):
            self._hold(holders.Slots(value, name, is_own, slots))
        if not cls.__dictoffset__ and not issubclass(cls, threading.local):
            return
        table = vars(value)
        if issubclass(cls, nn.Module):
            for each in (table[key] for key in MODULE_TABLES if isinstance(table.get(key), dict)):
                self._hold_attributes(each, name, is_own)
        self._hold_attributes(table, name, is_own)

    def _hold_attributes(self, table: dict[str, Any], name: str, is_own: bool) -> None:
        if id(table) not in self._seen:
            self._seen[id(table)] = table
            self._holders.append(holder := holders.Attributes(table, name, is_own))
            for key, value in holder.saved.items():
                if type(value) in _ATOMS:
                    continue
                if type(value) in _TABLES and not value and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._empty.append((value, holder, key))
                elif issubclass(type(value), (*_CONTAINERS, Substitute)) or callable(value):
                    (self._own if is_own else self._outside).append((holder.name_of(key), value))
                else:
                    self._follow_if_mentioned(key, holder.name_of(key), value, is_own)

    def _visit_class(self, cls: type) -> None:
        if self._is_foreign(cls.__module__):
            return
        self._outside += (("", base) for base in cls.__bases__)
        self._holders.append(holders.ClassAttributes(cls, cls.__name__, False))
        for key, value in vars(cls).items():
            if type(value) not in _ATOMS:
                self._follow_if_mentioned(key, f"{cls.__name__}.{key}", value, False)

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if self._is_foreign(module) or str(module).startswith("cupola."):
            self._follow(str, [("", vars(function).get("__wrapped__"))], False)
            return
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._hold(holders.Slots(cell, "", False, {name: _CELL}))
        self._hold_attributes(vars(function), code.co_name, False)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._follow(lambda _: f"a default of {code.co_name}", enumerate(defaults), False)

        names = _names_in(code)
        for name in names - self._mentioned:
            self._mentioned.add(name)
            for waiting in self._unmentioned.pop(name, ()):
                self._follow_if_mentioned(name, *waiting)
        own = holders.Globals(function.__globals__, "", False, names)
        self._hold(own)
        imported = [sys.modules.get(name) for name in names & {"random", "numpy", "numpy.random"}]
        self._visit_modules([*own.saved.values(), *imported], names)

    def _visit_modules(self, values: list[Any], names: frozenset[str]) -> None:
        """Of a foreign module, only the names themselves are held, as `random.uniform` is."""
        seen = set()
        for module in values:  # It grows.
            if issubclass(type(module), types.ModuleType) and id(module) not in seen:
                seen.add(id(module))
                table = vars(module)
                holder = holders.Globals(table, module.__name__, False, names & table.keys())
                values += holder.saved.values()
                if not self._is_foreign(module.__name__):
                    self._hold(holder)
                elif functions := {key: x for key, x in holder.saved.items() if callable(x)}:
                    self._holders.append(holders.Globals(table, holder.name, False, functions))
                    ours = (x for x in functions.items() if issubclass(type(x[1]), Substitute))
                    self._follow(holder.name_of, ours, False)

    def _hold(self, holder: Holder) -> None:
        self._holders.append(holder)
        if holder.saved:
            self._follow(holder.name_of, holder.saved.items(), holder.is_own)

    def _is_foreign(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        return package in _LIBRARIES or (package not in self._packages and _is_installed(package))

    def _follow_if_mentioned(self, key: str, name: str, value: object, is_own: bool) -> None:
        if key in self._mentioned:
            (self._own if is_own else self._outside).append((name, value))
        else:
            self._unmentioned[key].append((name, value, is_own))

    def _follow(self, name_of: Callable[[Any], str], entries: Any, is_own: bool) -> None:
        pending = self._own if is_own else self._outside
        pending += [(name_of(key), value) for key, value in entries if type(value) not in _ATOMS]


def _packages_of(model: object) -> set[str]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    parts = [base for cls in set(map(type, modules)) for base in cls.__mro__]
    parts += [hook for x in modules for table in forward_hooks_of(x) for hook in table.values()]
    return {"cupola", *(str(getattr(x, "__module__", "")).partition(".")[0] for x in parts)}


@functools.cache
def _is_installed(package: str) -> bool:
    file = str(getattr(sys.modules.get(package), "__file__", None))
    return "site-packages" in file or "dist-packages" in file


def _is_table(holder: Holder) -> bool:
    return isinstance(holder, holders.Mapping | holders.Sequence)


def _parts_of_callable(value: Any) -> tuple[Any, ...]:
    cls = type(value)
    if cls is types.MethodType:
        return value.__self__, value.__func__
    if cls is types.BuiltinMethodType:  # Such as `features.append`.
        return (value.__self__,)
    if issubclass(cls, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if issubclass(cls, property):
        return value.fget, value.fset
    if issubclass(cls, functools.cached_property):
        return (value.func,)
    return (value.__wrapped__,) if cls in (staticmethod, classmethod, _MEMOISED) else ()


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(texts, *inner)


def _slots_of(cls: type) -> dict[str, Any]:
    return dict(_descriptors_of(cls)) if hasattr(cls, "__slots__") else {}


def _descriptors_of(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            for key, value in vars(base).items():
                if type(value) is types.MemberDescriptorType:
                    yield key, value
