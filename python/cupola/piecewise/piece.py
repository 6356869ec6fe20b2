"""A submodule of a model whose Python is kept, and the engines that take its calls."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from cupola import _core
from cupola.base import memory
from cupola.base.text import printable
from cupola.base.torch_private import pytree
from cupola.capture.snapshot import Snapshot
from cupola.errors import InputError
from cupola.module import CompiledModule
from cupola.piecewise.contents import Contents

# On a GPU, the call that hears of it is a later one than the call at fault.
_BAD_INDEX = "an index was out of range"


def autocast_of(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@dataclass(frozen=True)
class Variant:
    """For one form of call. `orders` has each result's axes as eager lays them out in memory."""

    compiled: CompiledModule
    autocast: torch.dtype | None
    orders: Sequence[tuple[int, ...]]

    def __call__(self, args: Any, kwargs: Any) -> Any:
        result = self.compiled(*args, **kwargs)
        if not self._is_permuted:
            return result
        orders = iter(self.orders)  # The caller may take a view that only such strides allow.
        return pytree.tree_map_only(torch.Tensor, lambda x: _laid_out(x, next(orders)), result)

    def reading(self, copies: Mapping[object, torch.Tensor]) -> "Variant":
        """The same plans, on the copy that each weight's `memory.identity` leads to."""
        old = self.compiled
        live = old._executor.live.tensors.items()
        executor = old._executor.reader()({k: copies[memory.identity(x)].detach() for k, x in live})
        new = CompiledModule(executor, old._state(), old.report, old._attributes)
        return replace(self, compiled=new)

    @functools.cached_property
    def _is_permuted(self) -> bool:
        return any(list(order) != sorted(order) for order in self.orders)


def _laid_out(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.permute(order).contiguous().permute(sorted(order, key=order.__getitem__))


class Piece:
    """Takes a module's `forward` over. A call that no engine was built for still goes to that.

    Attributes:
        observer: If set, it is shown each call that an engine took.
    """

    def __init__(
        self, path: str, module: nn.Module, variants: Sequence[Variant], device: torch.device
    ) -> None:
        self.path, self.variants = path, variants
        self.observer: Callable[[Variant, Any, Any], None] | None = None
        self._module, self._eager, self._device = module, module.forward, device
        self._has_warned = False
        module.forward = functools.wraps(self._eager)(lambda *a, **k: self._call(a, k))

    def watch(self) -> None:
        """From now on, the engines are used only while the module stays as it is.

        The values of its parameters and buffers are live. A trace may have copied any other's.
        """
        snapshot = Snapshot(self._module, {})
        self._objects, self._referents = snapshot.own_containers(), list[object]()
        live = {id(x): x for x in (*self._module.parameters(), *self._module.buffers())}
        plain = [x for x in snapshot.own_tensors if id(x) not in live]
        self._tensors = [x for x in (*live.values(), *plain) if x.layout == torch.strided]
        self._object_watch = _core.ObjectWatch(self._objects, self._referents)
        self._tensor_watch = _core.TensorWatch(self._tensors, counts_writes=False)
        self._contents = Contents(plain)

    def copied(self, memo: dict[int, Any]) -> "Piece":
        """For the copy of the model that was made with `memo`."""
        module = memo[id(self._module)]
        module.forward = copy.deepcopy(self._eager, memo)
        copies = {memory.identity(x): memo[id(x)] for x in self._tensors if id(x) in memo}
        variants = [x.reading(copies) for x in self.variants] if self._is_unchanged() else []
        return Piece(self.path, module, variants, self._device)

    def _is_unchanged(self) -> bool:
        return (
            self._object_watch.matches()
            and self._tensor_watch.matches(self._tensors)
            and self._contents.matches()
        )

    def _call(self, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return self._eager(*args, **kwargs)
        reason = "it has changed since it was compiled"
        for variant in self.variants if self._is_unchanged() else ():
            if variant.autocast != autocast_of(self._device):
                reason = "it was compiled under another autocast"
                continue
            try:
                result = variant(args, kwargs)
            except InputError as error:
                if _BAD_INDEX in str(error):
                    raise
                reason = str(error)
                continue
            if self.observer:
                self.observer(variant, args, kwargs)
            return result
        self._warn(reason, pytree.tree_leaves((args, kwargs)))
        return self._eager(*args, **kwargs)

    def _warn(self, reason: str, given: list[Any]) -> None:
        is_empty = any(isinstance(x, torch.Tensor) and not x.numel() for x in given)
        if not (self._has_warned or is_empty):
            self._has_warned = True
            warnings.warn(
                printable(f"A call of '{self.path}' runs in PyTorch: {reason}"), stacklevel=2
            )
