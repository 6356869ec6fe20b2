"""Torch-TensorRT's Python API, on Cupola: `from cupola import torch_tensorrt`."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

import torch

from cupola.errors import InputError
from cupola.torch_tensorrt import _backend, dynamo, logging, ptq, runtime, ts
from cupola.torch_tensorrt._building import compile_ahead
from cupola.torch_tensorrt._calls import one_of
from cupola.torch_tensorrt._input import Input
from cupola.torch_tensorrt._module import load, save
from cupola.torch_tensorrt._mutable import MutableTorchTensorRTModule
from cupola.torch_tensorrt._refusals import DISTRIBUTED, WINDOWS, refused, refused_package
from cupola.torch_tensorrt._settings import Settings
from cupola.torch_tensorrt._types import Device, DeviceType, EngineCapability, dtype, memory_format
from cupola.torch_tensorrt.ts import convert_method_to_trt_engine

__all__ = [
    "Device",
    "DeviceType",
    "EngineCapability",
    "Input",
    "MutableTorchTensorRTModule",
    "TensorFormat",
    "compile",
    "convert_method_to_trt_engine",
    "cross_compile_for_windows",
    "distributed",
    "dtype",
    "dynamo",
    "load",
    "logging",
    "memory_format",
    "ptq",
    "runtime",
    "save",
    "ts",
]

__version__ = "2.14.0+cupola"  # The release whose API this follows.

_IRS = ("default", "dynamo", "torchscript", "ts", "fx", "torch_compile")

TensorFormat = memory_format
cross_compile_for_windows = refused("cross_compile_for_windows", WINDOWS)
distributed = refused_package("distributed", DISTRIBUTED, "_distributed", "_nccl_utils")


def compile(
    module: Any,
    ir: str = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    enabled_precisions: Any = None,
    **settings: Any,
) -> Any:
    """Compiles a module, an exported program or TorchScript.

    `ir="torch_compile"` waits for the first call. Every other `ir` gives the same engine, at once.
    """
    if not isinstance(ir, str) or ir not in _IRS:
        found = repr(ir) if isinstance(ir, str) else f"a {type(ir).__name__}: pass inputs= by name"
        raise InputError(f"ir must be one of {', '.join(_IRS)}, not {found}")
    settings["enabled_precisions"] = enabled_precisions
    if ir == "torch_compile":
        dynamic = settings.pop("dynamic", None)
        return torch.compile(module, backend=_backend.backend, dynamic=dynamic, options=settings)
    signature = settings.pop("input_signature", None)
    args = one_of(inputs=inputs, arg_inputs=arg_inputs, input_signature=signature)
    return compile_ahead(module, (args, kwarg_inputs), Settings.parse(settings))


def _answer_to_its_name() -> None:
    """Lets a script's later imports of `torch_tensorrt` stand, unless they have another meaning."""
    if "torch_tensorrt" not in sys.modules and not importlib.util.find_spec("torch_tensorrt"):
        ours = {name: x for name, x in sys.modules.items() if name.startswith(__name__)}
        sys.modules.update({name.removeprefix("cupola."): x for name, x in ours.items()})


_backend.register()
_answer_to_its_name()
