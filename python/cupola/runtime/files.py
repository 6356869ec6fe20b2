"""What an engine file holds for Python. Reading a file needs no PyTorch."""

from __future__ import annotations

import io
import json
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias, TypeGuard

from cupola import _core
from cupola.errors import DeviceError, EngineFileError
from cupola.report import Report
from cupola.report.data import Comparison, Fallback, Kernel, Profile, Quantization
from cupola.runtime import cases
from cupola.runtime.attributes import Attributes
from cupola.runtime.interface import Interface

if TYPE_CHECKING:
    import torch

    from cupola.runtime.executor import Executor

NOWHERE = "none"  # The core's name for no device.
_STATE, _STORED = "state/", "pytorch/"

File: TypeAlias = str | os.PathLike[str] | IO[bytes]


def is_open(file: object) -> TypeGuard[IO[bytes]]:
    """Whether it is a file object, and not a path."""
    if isinstance(file, io.TextIOBase):
        raise EngineFileError(f"{name_of(file)} is open for text: open it in binary mode, with 'b'")
    return hasattr(file, "read") or hasattr(file, "write")


def name_of(file: Any) -> str:
    if isinstance(file, str | os.PathLike):
        return str(Path(file).expanduser())
    return str(getattr(file, "name", "the file object"))


def source_of(file: Any) -> Path | bytes:
    """What `read` takes: the path, or the rest of a file object."""
    return file.read() if is_open(file) else Path(file).expanduser()


def write(contents: _core.Bundle | bytes, file: Any) -> None:
    if is_open(file):
        data = contents if isinstance(contents, bytes) else contents.to_bytes()
        shutil.copyfileobj(io.BytesIO(data), file)
    elif isinstance(contents, bytes):
        _core.save_file(Path(file).expanduser(), contents)
    else:
        contents.save(Path(file).expanduser())


def bundle_of(
    executor: Executor,
    state: Mapping[str, torch.Tensor],
    report: Report,
    extra_files: Mapping[str, str] | None = None,
    attributes: Attributes | None = None,
) -> _core.Bundle:
    """`extra_files` are the user's own texts, by name."""
    from cupola.base import memory

    tensors = {_STORED + name: tensor for name, tensor in executor.stored.items()}
    tensors |= {_STATE + name: tensor for name, tensor in state.items()}
    front = {
        "interface": asdict(executor.interface),
        "routine": executor.routine,
        "tensors": {name: [memory.dtype_name(x.dtype), x.shape] for name, x in tensors.items()},
        "strides": {name: tensor.stride() for name, tensor in executor.stored.items()},
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "architecture": report.target.architecture,
        "fallbacks": [asdict(each) for each in report.fallbacks],
        "build_seconds": report.build_seconds,
        "comparison": report.comparison and report.comparison.to_json(),
        "notices": report.notices,
        "cases": report.cases,
        "quantization": report.quantization and asdict(report.quantization),
        "versions": report.versions,
        "profile": report.profile and asdict(report.profile),
        "kernels": report.profile and [asdict(kernel) for kernel in report.kernels],
        "extra_files": dict(extra_files or {}),
        "attributes": attributes._to_json() if attributes else "{}",
    }
    return _core.Bundle(
        executor.engines,
        json.dumps(front, allow_nan=False),
        {name: memory.as_bytes(tensor) for name, tensor in tensors.items()},
        list(dict.fromkeys(each.op for each in report.fallbacks)),
    )


@dataclass(frozen=True)
class Saved:
    """A file's contents.

    `types` has the dtype and shape of each of the bundle's tensors, which are stored row-major.
    `strides` has those that PyTorch's ops are to be given them in.
    """

    bundle: _core.Bundle
    device: str | None
    interface: Interface
    routine: dict[str, Any] | None
    types: dict[str, Any]
    strides: dict[str, list[int]]
    report: Report
    extra_files: dict[str, str]
    attributes: Attributes

    @property
    def needs_pytorch(self) -> bool:
        found = cases.split(self.bundle.engines, self.interface, self.routine)
        is_divided = any(case.routine is not None for case in found)
        return bool(is_divided or self.interface.state or self.interface.signature.carriers())

    def parts(self) -> tuple[Executor, dict[str, torch.Tensor], Report, Attributes]:
        """What a `CompiledModule` is made of. This imports PyTorch."""
        from cupola.base import memory
        from cupola.runtime.executor import Executor

        state, stored = {}, {}
        for name, data in self.bundle.tensors.items():
            tensor = memory.from_bytes(data, *self.types[name])
            if name.startswith(_STATE):
                state[name.removeprefix(_STATE)] = tensor
            else:
                key = name.removeprefix(_STORED)
                stored[key] = memory.own_copy(tensor, "cpu", self.strides.get(key))
        executor = Executor(self.bundle.engines, self.interface, self.routine, stored, self.device)
        return executor, state, self.report, self.attributes


def read(source: Path | bytes, device: str | None, name: str) -> Saved:
    return saved_in(_core.Bundle.load(source, device), device, name)


def generates(bundle: _core.Bundle) -> bool:
    """Whether it is of a model that was compiled for a `Generation`."""
    try:
        return "generation" in json.loads(bundle.front)
    except (TypeError, ValueError):
        return False  # `saved_in` explains.


def at_hand(place: str) -> str:
    """Where a pickled module goes: where it was, else to the first GPU, else nowhere."""
    import torch

    if place != "cpu" and int(place.removeprefix("cuda:")) >= torch.cuda.device_count():
        return "cuda:0" if torch.cuda.is_available() else NOWHERE
    return place


def saved_in(bundle: _core.Bundle, device: str | None, name: str) -> Saved:
    descriptions = [json.loads(engine.describe()) for engine in bundle.engines]
    try:
        front = json.loads(bundle.front)
        interface = Interface.from_json(front["interface"])
        attributes = Attributes(json.loads(front.get("attributes", "{}")))
        fallbacks = [Fallback(**each) for each in front.get("fallbacks", [])]
        shown, held = cases.shown(descriptions, front.get("routine"))
        report = replace(
            Report.of(shown, front.get("architecture"), fallbacks, held + front.get("bytes", 0)),
            cases=list(front.get("cases", ())),
            build_seconds=front["build_seconds"],
            comparison=front["comparison"] and Comparison.from_json(front["comparison"]),
            notices=front["notices"],
            versions=dict(front.get("versions", {})),
        )
        if quantization := front.get("quantization"):
            report = replace(report, quantization=Quantization.from_json(quantization))
        reason = next(filter(None, (each["replanned"] for each in descriptions)), None)
        if front.get("profile") and not reason:
            kernels = [Kernel.from_json(each) for each in front["kernels"]]
            report = replace(report, kernels=kernels, profile=Profile.from_json(front["profile"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EngineFileError(
            f"{name} does not say how to call its engine from Python: compile the model again"
        ) from error
    if reason:
        notice = f"{os.path.basename(name)} was planned again on loading: {reason}"
        warnings.warn(notice, stacklevel=3)
        notice = f"Planned again on loading, and not verified: {reason}"
        report = replace(report, comparison=None, notices=[notice])
    place = bundle.engines[0].device if bundle.engines else _without_engine(device, report, name)
    routine, types = front.get("routine"), front.get("tensors", {})
    return Saved(
        bundle,
        place,
        interface,
        routine,
        types,
        front.get("strides", {}),
        report,
        front.get("extra_files", {}),
        attributes,
    )


def _without_engine(device: str | None, report: Report, name: str) -> str | None:
    """The device for a model that is all in PyTorch."""
    import torch

    device = device or ("cpu" if report.target.architecture == "cpu" else "cuda:0")
    if device.startswith("cuda:") and int(device[5:]) >= torch.cuda.device_count():
        raise DeviceError(f"cannot load {name} on {device}, which this machine lacks: pass device=")
    return None if device == NOWHERE else device
