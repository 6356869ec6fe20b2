"""Takes the weights that a compiled model needs from a `state_dict`."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy
import torch

from cupola.base import memory, subclasses
from cupola.errors import InputError
from cupola.runtime.interface import Interface

Weights: TypeAlias = Mapping[str, torch.Tensor]  # Dense, and on the CPU.

_SHOWN = 8


def select(
    state_dict: object,
    needs: Mapping[str, tuple[torch.dtype, Sequence[int]]],
    keys: Mapping[str, Sequence[str]],
    optional: Collection[str] = (),
) -> Weights:
    """Each needed tensor, under any of its `keys`. One `InputError` lists all that is wrong."""
    if not isinstance(state_dict, Mapping):
        found = type(state_dict).__name__
        raise InputError(f"refit takes a state_dict, as in model.state_dict(), not a {found}")
    state_dict = {**state_dict, **subclasses.unwrapped(state_dict)}
    weights, faults = {}, []
    for name, (dtype, shape) in needs.items():
        given = [key for key in keys.get(name, [name]) if key in state_dict]
        try:
            if given:
                weights[name] = _agreed(
                    {key: _fit(key, state_dict[key], dtype, shape) for key in given}
                )
            elif name not in optional:
                raise InputError(f"'{name}' is missing")
        except InputError as fault:
            faults.append(str(fault))
    _refuse(faults)
    return weights


def check_rest(state_dict: Mapping[str, object], interface: Interface) -> None:
    """Refuses what no engine would follow: a tensor that the model lacks, or one that it cached."""
    known, faults = {*(interface.model_keys or ()), *interface.state}, []
    lists_keys = interface.model_keys is not None
    for key, value in state_dict.items():
        if key in interface.cached:
            dtype, shape, _ = interface.cached[key]
            if fingerprint(_fit(key, value, getattr(torch, dtype), shape)) != interface.cached[key]:
                faults.append(
                    f"'{key}' has changed, but the engine holds a tensor that the model had cached "
                    "from it (empty the model's cache, and compile it again)"
                )
        elif lists_keys and key not in known and isinstance(value, torch.Tensor | numpy.ndarray):
            faults.append(f"the model has no '{key}'")
    _refuse(faults)


def fingerprint(tensor: torch.Tensor) -> list[Any]:
    """Its dtype, shape and digest, which tell if it changes and do not give its values away."""
    values = memory.as_bytes(tensor).numpy().data
    return [memory.dtype_name(tensor.dtype), [*tensor.shape], hashlib.sha256(values).hexdigest()]


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        more = f"; and {len(faults) - _SHOWN} more" if faults[_SHOWN:] else ""
        raise InputError(
            f"cannot refit, so nothing has changed: {'; '.join(faults[:_SHOWN])}{more}"
        )


def _fit(key: str, value: object, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if isinstance(value, numpy.ndarray):
        value = torch.from_numpy(value.copy())
    if not isinstance(value, torch.Tensor):
        raise InputError(f"'{key}' is a {type(value).__name__}, not a tensor")
    if value.is_meta or value.layout != torch.strided:
        raise InputError(f"'{key}' is sparse or on the meta device")
    if dtype.is_floating_point and [*value.shape, 2] == list(shape):
        value = memory.as_reals(value)
    if list(value.shape) != list(shape):
        raise InputError(f"'{key}' has shape {list(value.shape)}, not {list(shape)}")
    # FP8 values mean nothing without their scales, so they are not converted.
    converts = all(each.is_floating_point and each.itemsize > 1 for each in (value.dtype, dtype))
    if value.dtype != dtype and not converts:
        raise InputError(f"'{key}' has dtype {value.dtype}, not {dtype}")
    return memory.dense(value, "cpu").to(dtype)


def _agreed(tied: Mapping[str, torch.Tensor]) -> torch.Tensor:
    (name, first), *others = tied.items()
    for key, other in others:
        if not torch.equal(memory.as_bytes(first), memory.as_bytes(other)):
            raise InputError(
                f"'{key}' differs from '{name}', but the model was compiled with them tied"
            )
    return first
