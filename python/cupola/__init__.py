"""Cupola compiles a PyTorch model, ahead of time, into an engine for an NVIDIA GPU."""

from cupola._core import __version__ as __version__
from cupola.compiler import compile
from cupola.errors import DeviceError, EngineFileError, Error, InputError, UnsupportedError
from cupola.files import load, save
from cupola.inputs import Input
from cupola.module import CompiledModule
from cupola.timing import Timing, benchmark

__all__ = [
    "CompiledModule",
    "DeviceError",
    "EngineFileError",
    "Error",
    "Input",
    "InputError",
    "Timing",
    "UnsupportedError",
    "benchmark",
    "compile",
    "load",
    "save",
]
