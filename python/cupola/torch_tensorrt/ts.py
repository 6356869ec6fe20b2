"""The older front end, for TorchScript."""

import sys
from typing import Any

from cupola.torch_tensorrt import logging, ptq
from cupola.torch_tensorrt._building import compile_ahead
from cupola.torch_tensorrt._calls import one_of
from cupola.torch_tensorrt._refusals import RAW_ENGINES, refused
from cupola.torch_tensorrt._settings import Settings

__all__ = [
    "compile",
    "convert_method_to_trt_engine",
    "embed_engine_in_new_module",
    "logging",
    "ptq",
]

sys.modules[f"{__name__}.ptq"] = ptq  # Later releases had it here.
convert_method_to_trt_engine = refused("convert_method_to_trt_engine", RAW_ENGINES)
embed_engine_in_new_module = refused("embed_engine_in_new_module", RAW_ENGINES)


def compile(module: Any, inputs: Any = None, input_signature: Any = None, **settings: Any) -> Any:
    call = one_of(inputs=inputs, input_signature=input_signature), None
    return compile_ahead(module, call, Settings.parse(settings))
