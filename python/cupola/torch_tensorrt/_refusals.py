"""What only TensorRT has, and why."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from cupola.errors import UnsupportedError

DLA = "Cupola compiles for CUDA GPUs, and not for the DLA"
PLUGINS = (
    "Cupola does not use TensorRT, so it cannot run its converters or plugins. An op that the "
    "engine lacks runs in PyTorch, custom ops too: remove this"
)
RAW_ENGINES = (
    "Cupola makes no TensorRT engines. Compile the model and save it: Cupola's C++ API runs that "
    "file without Python"
)
STREAMING = "Cupola does not stream weights: an engine keeps all of its own on the GPU"
CALIBRATION_CACHE = "Cupola cannot read TensorRT's scales: use a DataLoaderCalibrator"
FP4 = "Cupola has no kernels for 4-bit floats: use torch.float8_e4m3fn or torch.int8"
CACHE = "Cupola's cache is a folder: name one with engine_cache_dir"
COMPILER = "It belongs to Torch-TensorRT's own compiler, which Cupola does not use"
DISTRIBUTED = "Cupola compiles for one device: compile each rank's own part, with no collectives"
LOWERING = (
    "Cupola's passes are its own, and cannot be added to. Rewrite the exported program's graph "
    "yourself, and compile that"
)
WINDOWS = "Cupola runs on Linux only"


def refuse(name: str, reason: str) -> NoReturn:
    raise UnsupportedError(f"{name} is not supported. {reason}")


def refused(name: str, reason: str) -> Callable[..., NoReturn]:
    """A function that can be imported, and says why it cannot be called."""
    return lambda *args, **kwargs: refuse(name, reason)


def refused_names(module: str, reason: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`, by which any other name can be imported and is refused if used."""

    def find(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Refused(f"{module}.{name}", reason)

    return find


def refused_package(name: str, reason: str, *submodules: str) -> ModuleType:
    """A package of the drop-in that has only such names."""
    for path in (name, *(f"{name}.{each}" for each in submodules)):
        module = ModuleType(f"{__package__}.{path}")
        vars(module).update(__getattr__=refused_names(path, reason), __path__=[])
        sys.modules[module.__name__] = module
    return sys.modules[f"{__package__}.{name}"]


class _Refused:
    def __init__(self, name: str, reason: str) -> None:
        self._name, self._reason = name, reason

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(self._name, self._reason)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return refused_names(self._name, self._reason)(name)
