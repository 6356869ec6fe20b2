"""A call's tensors, from what a model or an engine expects and what the command line says."""

import os
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.torch
import torch

from cupola.base.float8 import comparable
from cupola.capture.inputs import Input
from cupola.cli.shapes import Shape, unquoted
from cupola.errors import InputError
from cupola.runtime.formats import ZIP_FAULTS

_SHORT_DTYPES = {
    **{f"{kind}{bits}": f"float{bits}" for kind in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "u8": "uint8",
    "bf16": "bfloat16",
}


@dataclass(frozen=True)
class Slot:
    """A tensor argument, with whatever its model's file says of it."""

    name: str
    dtype: torch.dtype | None = None
    shape: Sequence[int] | None = None
    example: torch.Tensor | None = None
    is_optional: bool = False
    fixed_axes: Sequence[int] = ()


def fill(slots: Sequence[Slot], arguments: Namespace, device: torch.device) -> dict[str, Any]:
    """A tensor or an `Input` for each slot's name, but for the optional ones not mentioned."""
    shapes = _assign(slots, [(each.name, each) for each in arguments.shapes], "--shape")
    values = _assign(
        slots, [x for text in arguments.inputs for x in _read(text, slots)], "--inputs"
    )
    filled = {}
    for slot in slots:
        shape, value = shapes.get(slot.name), values.get(slot.name)
        if shape is not None or value is not None or not slot.is_optional:
            filled[slot.name] = _fill_one(slot, shape, value, device)
    return filled


def calibration_in(text: str, slots: Sequence[Slot]) -> list[torch.Tensor]:
    """A file's tensor for each slot."""
    values = _assign(slots, list(_read(text, slots)), "--calibration")
    if missing := [slot.name for slot in slots if slot.name not in values]:
        raise InputError(f"--calibration {text} has no '{missing[0]}': put all inputs in one file")
    return [converted(slot.name, values[slot.name], slot.dtype) for slot in slots]


def _fill_one(
    slot: Slot, shape: Shape | None, value: torch.Tensor | None, device: torch.device
) -> torch.Tensor | Input:
    dtype = _dtype(shape.dtype) if shape and shape.dtype else slot.dtype
    if value is not None and shape is not None:
        raise InputError(f"'{slot.name}' has both --shape and --inputs: give one")
    if value is not None:
        return converted(slot.name, value, dtype).to(device)
    if shape is not None:
        known = slot.shape if slot.shape and len(slot.shape) == len(shape.axes) else None
        for index in slot.fixed_axes:
            if known and set(shape.axes[index]) != {known[index]}:
                raise InputError(
                    f"axis {index} of '{slot.name}' was exported with the fixed size "
                    f"{known[index]}: export the model again with that size, or with dynamic_shapes"
                )
        usual = [_usual(axis, known and known[index]) for index, axis in enumerate(shape.axes)]
        low, high = ([axis[end] for axis in shape.axes] for end in (0, -1))
        return Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype, device=device)
    if slot.example is not None:
        return slot.example.to(device)
    if slot.shape is None:
        raise InputError(
            f"the file does not say what shape '{slot.name}' has: pass such as "
            f"--shape {slot.name}=1x3x224x224, or --inputs {slot.name}=values.npy"
        )
    return Input(slot.shape, dtype, device=device)


def _usual(axis: tuple[int, ...], example: Any) -> int:
    if len(axis) == 2:
        return int(example) if example and axis[0] <= example <= axis[1] else axis[1]
    return axis[len(axis) // 2]


def _assign(
    slots: Sequence[Slot], given: Sequence[tuple[str | None, Any]], option: str
) -> dict[str, Any]:
    """Those with no name take, in order, the slots that the others leave."""
    names = [slot.name for slot in slots]
    named = [name for name, _ in given if name is not None]
    free = (name for name in names if name not in named)
    assigned = {}
    for name, value in given:
        key = name or next(free, None)
        if key not in names or key in assigned:
            fault = f"'{name}' twice" if key in assigned else f"'{name}'" if name else "too many"
            raise InputError(f"{option} gives {fault}: the inputs are {', '.join(names) or 'none'}")
        assigned[key] = value
    return assigned


def _read(text: str, slots: Sequence[Slot]) -> Iterator[tuple[str | None, torch.Tensor]]:
    name, _, rest = text.partition("=")
    name = unquoted(name)
    is_named = bool(rest) and not os.path.exists(os.path.expanduser(text))
    file = Path(os.path.expanduser(rest if is_named else text))
    tensors = _tensors_in(file)
    if is_named and name in tensors:
        yield name, tensors[name]
    elif len(tensors) == 1 and (is_named or not any(x.name in tensors for x in slots)):
        yield name if is_named else None, next(iter(tensors.values()))
    elif is_named:
        raise InputError(f"{file} has no '{name}', but {', '.join(tensors) or 'nothing'}")
    else:  # NumPy calls the arrays that were given no names arr_0 and so on.
        yield from ((None if key.startswith("arr_") else key, x) for key, x in tensors.items())


def _tensors_in(file: Path) -> dict[str, torch.Tensor]:
    with file.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    try:
        if is_safetensors and not zipfile.is_zipfile(file):
            return safetensors.torch.load_file(file)
        loaded = numpy.load(file, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, numpy.ndarray) else dict(loaded)
        return {
            name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C"))
            for name, x in arrays.items()
        }
    except (AttributeError, TypeError, safetensors.SafetensorError, *ZIP_FAULTS):
        raise InputError(
            f"{file} is no whole .npy, .npz or .safetensors file of numbers: write it with "
            "numpy.save(path, x.numpy())"
        ) from None


def converted(name: str, value: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """NumPy's defaults are seldom the model's. Floats may be rounded, but not overflow."""
    if dtype is None:
        return value
    fits = dtype.is_complex or not value.is_complex()
    result = value.to(dtype) if fits else value
    if dtype.is_floating_point or dtype.is_complex:
        fits = fits and torch.equal(comparable(result).isfinite(), comparable(value).isfinite())
    else:  # A number that wraps around comes back the same, but with another sign.
        fits = fits and torch.equal(result.to(value.dtype), value)
        fits = fits and torch.equal(result.double() < 0, value.double() < 0)
    if not fits:
        raise InputError(f"'{name}' must be {dtype}, which cannot hold the file's {value.dtype}s")
    return result


def _dtype(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"'{text}' is no dtype: expected such as float16, int64 or bool")
    return dtype
