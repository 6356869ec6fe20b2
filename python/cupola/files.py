"""Saving and loading compiled modules."""

import json
import os
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from cupola import _core
from cupola.errors import DeviceError, EngineFileError
from cupola.interface import Interface
from cupola.module import CompiledModule
from cupola.report import Comparison, Report


def save(module: CompiledModule, path: str | os.PathLike[str]) -> None:
    """Writes a compiled module to one file. If that fails, an earlier file there stays whole."""
    if not isinstance(module, CompiledModule):
        raise TypeError(
            f"save() takes the result of cupola.compile, then a path, not a {type(module).__name__}"
        )
    report = module.report
    front = {
        "interface": asdict(module._interface),
        "build_seconds": report.build_seconds,
        "comparison": report.comparison and report.comparison.to_json(),
        "notices": report.notices,
    }
    module._engine.save(Path(path).expanduser(), json.dumps(front, allow_nan=False))


def load(
    path: str | os.PathLike[str], device: torch.device | str | int | None = None
) -> CompiledModule:
    """Reads a module that `save` wrote, onto `device` or else the kind that it was built for.

    The file holds machine code: load only what you would run as a program.
    """
    file = Path(path).expanduser()
    engine, text = _core.load(file, None if device is None else _device_name(device))
    description = json.loads(engine.describe())
    try:
        front = json.loads(text)
        interface = Interface.from_json(front["interface"])
        comparison = front["comparison"] and Comparison.from_json(front["comparison"])
        seconds, notices = front["build_seconds"], front["notices"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineFileError(
            f"{file} does not say how to call its engine from Python: compile the model again"
        ) from error
    if reason := description["replanned"]:
        warnings.warn(f"{file.name} was planned again on loading: {reason}", stacklevel=2)
        comparison, notices = None, [f"Planned again on loading, and not verified: {reason}"]
    return CompiledModule(engine, interface, Report.of(description, seconds, comparison, notices))


def _device_name(device: torch.device | str | int) -> str:
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise DeviceError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if place.type == "cpu":
        return "cpu"
    if place.index is None:
        return f"cuda:{torch.cuda.current_device() if torch.cuda.is_available() else 0}"
    return str(place)
