"""Calls a model that is divided between engines and PyTorch.

It gives such a model what the core gives a lone engine: arguments are checked before anything
runs, calls that write keep their order, and no call sees a change of weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cupola import _core
from cupola.base import memory
from cupola.base.torch_private import no_autocast, set_grad_enabled
from cupola.errors import InputError, raise_if_out_of_memory
from cupola.runtime.interface import Interface
from cupola.runtime.interpreter import Sizes
from cupola.runtime.turns import Turns

_Type = tuple[torch.Size, torch.dtype, torch.device]


class Divided:
    def __init__(
        self,
        routine: Callable[[Sequence[Any], Sizes], Sequence[Any]],
        interface: Interface,
        binder: _core.SizeBinder,
        device: torch.device,
    ) -> None:
        self._routine = routine
        self._interface = interface
        self._device = device
        self._names = [*interface.signature.input_names(), *interface.state]
        self._written = interface.all_written()
        self._bind = functools.lru_cache(256)(
            functools.partial(solve_sizes, interface, binder, device)
        )
        self.turns = Turns(device, bool(interface.state))

    def run(self, *tensors: Any) -> tuple[Any, ...]:
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                name = next(x for x, y in zip(self._names, tensors, strict=True) if y is tensor)
                found = type(tensor).__name__
                raise InputError(
                    f"input '{name}' is a {found}, but the engine takes a torch.Tensor"
                )
        if on_host := self._interface.host_inputs:
            tensors = tuple(x.cpu() if i in on_host else x for i, x in enumerate(tensors))
        sizes = self._bind(*[(x.shape, x.dtype, x.device) for x in tensors])
        if self._written:
            self._check_writes(tensors)
        outputs: tuple[Any, ...] = self.turns.call(self._run, tensors, sizes)
        return outputs

    def _run(self, tensors: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
        # The routine has every cast that was traced, and the engines expect just those dtypes.
        had_gradients = torch.is_grad_enabled()
        set_grad_enabled(False)  # `no_grad` would cost as much as an op.
        try:
            with no_autocast():
                return tuple(self._routine(tensors, sizes))
        except torch.OutOfMemoryError as error:
            raise_if_out_of_memory(error)
            raise
        finally:
            set_grad_enabled(had_gradients)

    def _check_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        if pair := memory.find_overlap(tensors, self._written):
            written, other = (self._names[index] for index in pair)
            raise InputError(
                f"the model writes to '{written}', which shares memory with '{other}': pass a clone"
            )
        for index in self._written:
            axes = zip(tensors[index].shape, tensors[index].stride(), strict=True)
            if any(size > 1 and stride == 0 for size, stride in axes):
                raise InputError(
                    f"the model writes to '{self._names[index]}', which is expanded: pass a clone"
                )


def solve_sizes(
    interface: Interface, binder: _core.SizeBinder, home: torch.device, *types: _Type
) -> Sizes:
    """The dynamic sizes of a call that fits. PyTorch has dtypes that the core cannot check."""
    names = interface.signature.input_names()
    for index, (name, (_, dtype, device), expected) in enumerate(
        zip(names, types, interface.input_dtypes, strict=False)
    ):
        if device != home and index not in interface.host_inputs:
            raise InputError(f"input '{name}' is on {device}, but the engine is on {home}")
        if (found := memory.dtype_name(dtype)) != expected:
            raise InputError(f"input '{name}' has dtype {found}, but the engine takes {expected}")
    return interface.bind(binder, [shape for shape, _, _ in types])
