"""`cupola doctor`: what Cupola needs of this machine, and finds. It imports no PyTorch."""

import ctypes
import importlib.util
import os
import platform
import runpy
from argparse import Namespace
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t
from dataclasses import asdict, dataclass
from pathlib import Path

from cupola import _core
from cupola.base import cache
from cupola.base.text import format_bytes
from cupola.cli.outcome import Outcome, Status, grid
from cupola.errors import DeviceError

_CUDAS = ("12", "13")
_OLDEST_GPU = (7, 5)
_CAPABILITY = (75, 76)  # The attributes for a compute capability's two parts.
_NO_DEVICE = 100
_PYTORCH = "pip install 'torch>=2.11' --index-url https://download.pytorch.org/whl/cu130"


@dataclass(frozen=True)
class Finding:
    """`remedy` is None if all is well."""

    name: str
    found: str
    remedy: str | None = None


def run(arguments: Namespace) -> Outcome:
    findings = [
        Finding("Cupola", f"{_core.__version__}, on Python {platform.python_version()}"),
        _pytorch(),
        *_driver_and_gpus(),
        _library("NVRTC", _core.nvrtc_path, _nvrtc_version),
        _library("cuBLASLt", _core.cublaslt_path, _of("cublasLtGetVersion")),
        _library("cuDNN", _core.cudnn_path, _of("cudnnGetVersion")),
        _library("cuFFT", _core.cufft_path, _cufft_version),
        _cache(),
    ]
    remedies = [f"{each.name}: {each.remedy}" for each in findings if each.remedy]
    rows = [(x.name, "FIX" if x.remedy else "ok", x.found) for x in findings]
    return Outcome(
        {"ok": not remedies, "findings": [asdict(each) for each in findings]},
        [grid(rows), "\n".join(remedies) or "All is in place."],
        Status.CHECK_FAILED if remedies else Status.OK,
    )


def _pytorch() -> Finding:
    folders = _folders_of("torch")
    if not folders:
        return Finding("PyTorch", "not installed", _PYTORCH)
    build = runpy.run_path(str(folders[0] / "version.py"))
    version, cuda = build["__version__"], build["cuda"]
    is_recent = tuple(map(int, version.split(".")[:2])) >= (2, 11)
    found = f"{version}, for CUDA {cuda}" if cuda else f"{version}, without CUDA"
    is_served = is_recent and cuda and cuda.split(".")[0] in _CUDAS
    return Finding("PyTorch", found, None if is_served else _PYTORCH)


def _driver_and_gpus() -> Iterator[Finding]:
    try:
        _core.check_driver()
        remedy = None
    except DeviceError as error:
        remedy = str(error)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        advice = "In a container, pass --gpus all. Compiling with --target needs none."
        yield Finding("Driver", "libcuda.so.1 not found", f"{remedy} {advice}")
        return
    version, count = c_int(), c_int()
    driver.cuDriverGetVersion(byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    yield Finding("Driver", f"for CUDA {major}.{minor}", remedy)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(byref(count))
    if status not in (0, _NO_DEVICE):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, byref(name))
        found = f"the driver fails with {(name.value or b'error').decode()} ({status})"
        yield Finding("GPU", found, "Check nvidia-smi. After an update of the driver, restart.")
    elif not count.value:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = f"CUDA_VISIBLE_DEVICES is '{chosen}': unset it."
        yield Finding("GPU", "none", "Check nvidia-smi." if chosen is None else hidden)
    yield from (_gpu(driver, index) for index in range(count.value))


def _gpu(driver: ctypes.CDLL, index: int) -> Finding:
    device, memory, parts = c_int(), c_size_t(), (c_int(), c_int())
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGet(byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(byref(memory), device)
    for part, attribute in zip(parts, _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(byref(part), attribute, device)
    major, minor = (part.value for part in parts)
    found = f"{name.value.decode()}, sm_{major}{minor}, {format_bytes(memory.value)}"
    too_old = "Cupola needs sm_75 or later, such as a T4 or an RTX 20 card."
    return Finding(f"GPU {index}", found, too_old if (major, minor) < _OLDEST_GPU else None)


def _library(
    name: str, find: Callable[[], os.PathLike[str]], version: Callable[[ctypes.CDLL], str]
) -> Finding:
    try:
        path = os.fspath(find())
    except DeviceError as error:
        return Finding(name, "missing or unusable", str(error))
    return Finding(name, f"{version(ctypes.CDLL(path))}, from {path}")


def _nvrtc_version(library: ctypes.CDLL) -> str:
    major, minor = c_int(), c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _cufft_version(library: ctypes.CDLL) -> str:
    parts = c_int(), c_int(), c_int()
    for kind, part in enumerate(parts):
        library.cufftGetProperty(kind, byref(part))
    return ".".join(str(part.value) for part in parts)


def _of(function: str) -> Callable[[ctypes.CDLL], str]:
    def version(library: ctypes.CDLL) -> str:
        number = getattr(library, function)()
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    return version


def _cache() -> Finding:
    folder = cache.folder()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding("Cache", str(folder))
    remedy = "Set CUPOLA_CACHE_DIR to a folder that can be written, or each build tunes anew."
    return Finding("Cache", f"{folder} cannot be written", remedy)


def _folders_of(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or ()]
