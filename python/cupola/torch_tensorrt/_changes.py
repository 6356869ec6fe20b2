"""Records of a model, from which to tell later what has changed in it."""

import itertools
import logging
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import fx, nn

from cupola import _core
from cupola.base import memory, subclasses
from cupola.base.torch_private import script_attributes, version_of
from cupola.capture.torchscript import is_script

_PLAIN = (bool, int, float, complex, str, bytes, numpy.generic, torch.device, type(None))
_SEQUENCES = (list, tuple, set, frozenset, deque)
# These lead to much of the process, and to caches that change by themselves.
_NOT_ENTERED = (type, ModuleType, logging.Logger, fx.Graph)


class Outline:
    """All that can be reached from an object, but for its arrays' values and where they lie.

    Attributes:
        tensors: Those with values, in an order that matching outlines share.
        arrays: NumPy's, likewise.
        containers: The objects that lead to others.
    """

    def __init__(self, subject: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[numpy.ndarray[Any, Any]] = []
        self.containers: list[object] = []
        self._places: dict[int, int] = {}
        self._reached = [subject]  # It grows as it is read, and keeps addresses from being reused.
        self._entries = [self._describe(*each) for each in enumerate(self._reached)]

    def matches(self, other: "Outline") -> bool:
        return self._entries == other._entries

    def _describe(self, place: int, value: Any) -> object:
        if isinstance(value, _PLAIN):
            return type(value), repr(value)
        if (first := self._places.setdefault(id(value), place)) != place:
            return first
        if isinstance(value, torch.Tensor) and not subclasses.is_wrapper(value):
            if memory.is_plain(value) and not (value.is_meta or value.is_quantized):
                self.tensors.append(value)
            return value.shape, value.dtype, value.layout, value.is_meta
        if isinstance(value, numpy.ndarray):
            self.arrays.append(value)
            return value.shape, value.dtype
        if isinstance(value, _NOT_ENTERED):
            return id(value)
        self.containers.append(value)
        with suppress(AttributeError):
            self.containers.append(object.__getattribute__(value, "__dict__"))
        contents = _contents(value)
        self._reached += contents
        is_only_contents = isinstance(value, (dict, *_SEQUENCES, nn.Module))
        return type(value) if is_only_contents else (type(value), id(value)), len(contents)


def _contents(value: Any) -> list[object]:
    if _is_script(value):
        return [*itertools.chain(*script_attributes(value))]
    state = object.__getstate__(value)  # None, its attributes, or those and its slots.
    tables: list[Any] = [*state] if isinstance(state, tuple) else [state]
    tables += [value] if isinstance(value, dict) else []
    pairs = (pair for table in filter(None, tables) for pair in table.items())
    return [*(value if isinstance(value, _SEQUENCES) else ()), *itertools.chain(*pairs)]


def _is_script(value: object) -> bool:
    return isinstance(value, nn.Module) and is_script(value)


class Snapshot:
    """A model as an engine was built for it.

    The engine reads the tensors in `live` for itself, and so do calls the parameters and buffers.
    Tracing may have taken any other array's values for constants.
    """

    def __init__(self, model: nn.Module, outline: Outline, live: Collection[torch.Tensor]) -> None:
        self.outline = outline
        followed = {*map(id, itertools.chain(live, model.parameters(), model.buffers()))}
        self._loose = [x for x in outline.tensors if id(x) not in followed]
        self._values = self._read_values()
        self._places = _core.TensorWatch(outline.tensors, counts_writes=False)
        self._referents: list[object] = []
        self._objects = _core.ObjectWatch(outline.containers, self._referents)
        self._has_script = any(map(_is_script, outline.containers))  # C++ holds its attributes.

    def is_untouched(self) -> bool:
        """Quick. If not, the model may yet match, as when an attribute was set to what it was."""
        return (
            self._objects.matches()
            and self._places.matches(self.outline.tensors)
            and self._read_values() == self._values
            and not self._has_script
        )

    def matches(self, other: "Snapshot") -> bool:
        """Whether one engine serves both, once it is told where the live tensors are."""
        return self.outline.matches(other.outline) and self._values == other._values

    def _read_values(self) -> list[object]:
        return [*(array.tobytes() for array in self.outline.arrays), *map(_value_of, self._loose)]


def _value_of(tensor: torch.Tensor) -> object:
    """To read a GPU's tensor would be to wait for it in each call."""
    if tensor.is_cpu:
        return memory.as_bytes(tensor).numpy().tobytes()
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else version_of(tensor)
