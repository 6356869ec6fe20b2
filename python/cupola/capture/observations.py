"""Notes what a model asks of strides while it is traced, where export answers and keeps no record.

Nor does export record a `contiguous()` that had nothing to do.
"""

import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from cupola.base import torch_private
from cupola.base.patch import patched
from cupola.base.torch_private import FakeTensor, version_of
from cupola.capture.aliasing import Request
from cupola.capture.effects import storage_key
from cupola.capture.snapshot import is_models_frame


@dataclass
class Observations:
    """What one trace was asked.

    Attributes:
        stride_tests: The tensors whose strides it read, by their storages.
    """

    stride_tests: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    _uncopied: list[tuple[Request, int]] = field(default_factory=list)

    def uncopied(self, written: Container[Hashable]) -> list[Request]:
        """The calls of `contiguous()` that handed back a tensor which then changed.

        `written` has the storages that the trace writes to at any time.
        """
        changed = (x for x, version in self._uncopied if _version(x.operand) != version)
        return [each for each in changed if storage_key(each.operand) in written]


@contextmanager
def observed() -> Iterator[Observations]:
    found, thread = Observations(), threading.get_ident()

    def is_models() -> bool:
        return is_models_frame(sys._getframe(2)) and threading.get_ident() == thread

    def question(original: Callable[..., Any]) -> Callable[..., Any]:
        def ask(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_models():
                found.stride_tests[storage_key(self)] = self
            return original(self, *args, **kwargs)

        return ask

    def conversion(original: Callable[..., Any]) -> Callable[..., Any]:
        def contiguous(self: torch.Tensor, memory_format: Any = torch.contiguous_format) -> Any:
            result = original(self, memory_format=memory_format)
            if result is self and torch_private.get_proxy_mode():
                found._uncopied.append((Request(self, self.shape, memory_format), _version(self)))
            return result

        return contiguous

    with ExitStack() as stack:
        for name in ("is_contiguous", "stride"):
            stack.enter_context(patched(FakeTensor, name, question))
        stack.enter_context(patched(FakeTensor, "contiguous", conversion))
        yield found


def _version(tensor: torch.Tensor) -> Any:
    """An inference tensor counts no changes, so it may have had any."""
    return object() if tensor.is_inference() else version_of(tensor)
