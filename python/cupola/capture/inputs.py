"""The example arguments of `compile`, and `Input`, which stands for one."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cupola.base import layout, memory
from cupola.base.layout import Layout
from cupola.base.torch_private import pytree
from cupola.errors import DeviceError, InputError, raise_if_out_of_memory


@dataclass(frozen=True, init=False)
class Input:
    """Describes a tensor argument, in place of an example of it.

    Give `shape`, or all of `min_shape`, `opt_shape` and `max_shape`: the engine then takes any
    shape in that range, and is tuned for `opt_shape`. `dtype` and `device` default to those of the
    model's parameters.
    """

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    dtype: torch.dtype | None
    device: torch.device | None = None

    def __init__(
        self,
        shape: Iterable[int] | None = None,
        dtype: torch.dtype | None = None,
        *,
        min_shape: Iterable[int] | None = None,
        opt_shape: Iterable[int] | None = None,
        max_shape: Iterable[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        bounds = {"min_shape": min_shape, "opt_shape": opt_shape, "max_shape": max_shape}
        if any((bound is None) == (shape is None) for bound in bounds.values()):
            raise InputError("Input takes shape, or else all of min_shape, opt_shape and max_shape")
        if not isinstance(dtype, torch.dtype | None):
            raise InputError(f"Input's dtype must be a torch.dtype, not {dtype!r}")
        if shape is None:
            low, usual, high = (_shape(name, bound) for name, bound in bounds.items())
        else:
            low = usual = high = _shape("shape", shape)
        if not len(low) == len(usual) == len(high) or not all(
            a <= b <= c for a, b, c in zip(low, usual, high, strict=True)
        ):
            raise InputError(
                "Input needs shapes of one rank, with min_shape <= opt_shape <= max_shape on "
                f"every axis, but has {low}, {usual} and {high}"
            )
        vars(self).update(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype)
        vars(self).update(device=None if device is None else usable_device(device))

    def _ranges(self) -> dict[int, tuple[int, int]]:
        bounds = enumerate(zip(self.min_shape, self.max_shape, strict=True))
        return {axis: (low, high) for axis, (low, high) in bounds if low < high}


@dataclass(frozen=True)
class Example:
    """One tensor among the arguments, and the `Input` that it was made from, if any."""

    name: str
    tensor: torch.Tensor
    spec: Input | None


class Arguments:
    """The example call, with a tensor in place of each `Input`, on one device or beside it.

    Attributes:
        destination: Where the user's calls will be. It is `device` unless they are `on_host()`.
    """

    def __init__(
        self,
        inputs: object,
        kwargs: object,
        state: Iterable[torch.Tensor],
        may_be_offloaded: bool = False,
    ) -> None:
        if isinstance(inputs, torch.Tensor | Input):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list):
            hint = "; pass keyword arguments as kwargs=" if isinstance(inputs, Mapping) else ""
            found = type(inputs).__name__
            raise InputError(f"inputs must be a tuple of the model's arguments, not {found}{hint}")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        leaves, structure = pytree.tree_flatten((tuple(inputs), dict(kwargs or {})))

        state = list(state)
        if any(map(is_lazy, state)):
            raise InputError("the model has lazy layers with no weights yet: call it once first")
        given = [x for x in leaves if isinstance(x, torch.Tensor | Input)]
        places = {x.device for x in given if x.device}
        if len(places) > 1:
            places = {x.device for x in given if x.device and not _may_stay_on_host(x)}
        is_offloaded = may_be_offloaded and bool(places) and all(x.is_cpu for x in state)
        self.device = self.destination = _device(places, [] if is_offloaded else state)
        dtype = next((x.dtype for x in state if x.is_floating_point()), torch.get_default_dtype())
        generator = torch.Generator().manual_seed(0)
        self._specs: dict[int, Input] = {}
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Input):
                leaves[index] = _draw(leaf, leaf.dtype or dtype, generator).to(self.device)
                self._specs[id(leaves[index])] = leaf
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.args: tuple[Any, ...]
        self.kwargs: dict[str, Any]
        self.args, self.kwargs = pytree.tree_unflatten(leaves, structure)

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Arguments":
        """The same call on others."""
        call, others = copy.copy(self), iter(tensors)
        call.args, call.kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(others), (self.args, self.kwargs)
        )
        call.tensors, call._specs = list(tensors), {}
        return call

    def on_host(self) -> "Arguments":
        """The same call on copies that a model on the CPU can take."""
        call = self.with_tensors([memory.strided_copy(x, "cpu") for x in self.tensors])
        pairs = zip(call.tensors, map(self.spec_of, self.tensors), strict=True)
        call.device, call._specs = torch.device("cpu"), {id(x): spec for x, spec in pairs if spec}
        return call

    def spec_of(self, tensor: torch.Tensor) -> Input | None:
        return self._specs.get(id(tensor))

    def ranges_of(self, tensor: torch.Tensor) -> dict[int, tuple[int, int]]:
        """The least and greatest size of each axis that an `Input` made dynamic."""
        spec = self.spec_of(tensor)
        return spec._ranges() if spec else {}


def resized(tensor: torch.Tensor, shape: Sequence[int], order: Layout | None) -> torch.Tensor:
    """Cropped or repeated, so that it holds only values that an example has, if that has any."""
    if list(tensor.shape) == list(shape):
        return tensor
    tensor = memory.resized(tensor.detach(), shape) if tensor.numel() else tensor.new_zeros(shape)
    return tensor if order is None else memory.laid_out(tensor, layout.strides_for(order, shape))


def _shape(name: str, sizes: Any) -> tuple[int, ...]:
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise InputError(f"Input's {name} must be a sequence of integers, not {sizes!r}") from None
    if any(size < 0 for size in shape):
        raise InputError(
            f"Input's {name} has a negative size: {shape}. For a size that varies, give "
            "min_shape, opt_shape and max_shape"
        )
    return shape


def usable_device(given: torch.device | str | int) -> torch.device:
    """The CPU, or a GPU of this machine with its index."""
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise DeviceError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {given!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f"there is no {device}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _may_stay_on_host(given: torch.Tensor | Input) -> bool:
    """As PyTorch takes a scalar beside a GPU's tensors, or lengths and indices."""
    if isinstance(given, Input) or not given.is_cpu:
        return False
    return given.dim() == 0 or (given.dim() == 1 and not given.is_floating_point())


def _device(devices: set[torch.device], state: list[torch.Tensor]) -> torch.device:
    devices = devices or {state[0].device if state else torch.get_default_device()}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise InputError(f"the inputs are on {found}: move them all to one device")
    device = devices.pop()
    if device.type not in ("cpu", "cuda"):
        raise DeviceError(f"cannot compile on device '{device}': expected a CPU or CUDA device")
    if state and all(x.device != device for x in state):
        raise InputError(
            f"the inputs are on {device} but the model is on {state[0].device}: "
            "move one to the other with .to()"
        )
    return device


def _draw(spec: Input, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Values that any model takes: zero is an index into every table, and true masks nothing."""
    try:
        if dtype.is_floating_point:
            return torch.randn(spec.opt_shape, generator=generator, device="cpu").to(dtype)
        return torch.full(spec.opt_shape, dtype == torch.bool, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise InputError(f"cannot make a {dtype} {list(spec.opt_shape)}: {error}") from None
