"""Torch-TensorRT's names for dtypes, layouts and devices."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy
import torch

from cupola.capture.inputs import usable_device
from cupola.errors import InputError
from cupola.torch_tensorrt._refusals import DLA, FP4, refuse


class dtype(Enum):
    """Each has PyTorch's dtype for its value, if there is one."""

    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    f16 = fp16 = float16 = half = torch.float16
    bf16 = bfloat16 = torch.bfloat16
    f32 = fp32 = float32 = float = torch.float32
    f64 = fp64 = float64 = double = torch.float64
    f8 = fp8 = float8 = torch.float8_e4m3fn
    f4 = fp4 = float4 = torch.float4_e2m1fn_x2
    b = bool = torch.bool
    unknown = None

    @classmethod
    def _from(cls, given: Any, use_default: Any = False) -> "dtype":
        """From one of these, or PyTorch's or NumPy's."""
        try:
            if isinstance(given, dtype | torch.dtype | None):
                return cls(given)
            return cls[given if isinstance(given, str) else numpy.dtype(given).name]
        except (KeyError, TypeError, ValueError):
            raise InputError(f"expected a dtype such as torch.half, not {given!r}") from None

    def to(self, library: Any, use_default: Any = False) -> Any:
        """As a `torch.dtype` or a `numpy.dtype`."""
        own = torch.float32 if self.value is None and use_default else self.value
        if own is None or library not in (torch.dtype, numpy.dtype):
            raise TypeError(f"cannot convert {self} to {library}")
        return own if library is torch.dtype else torch.empty(0, dtype=own).numpy().dtype


class memory_format(Enum):
    """An engine takes inputs in any of these."""

    linear = contiguous = NCHW = torch.contiguous_format
    hwc = channels_last = NHWC = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d


class DeviceType(Enum):
    GPU = "gpu"
    DLA = "dla"


class EngineCapability(Enum):
    STANDARD = default = "standard"
    SAFETY = safe_gpu = "safety"
    DLA_STANDALONE = safe_dla = "dla_standalone"


class Device:
    """A GPU, from such as "cuda:1" or "gpu:1", or from `gpu_id`."""

    device_type = DeviceType.GPU
    dla_core = -1

    def __init__(
        self,
        spec: str | None = None,
        *,
        gpu_id: int = 0,
        dla_core: int = -1,
        allow_gpu_fallback: bool = False,
        device_type: DeviceType = DeviceType.GPU,
    ) -> None:
        kind, _, index = (f"gpu:{gpu_id}" if spec is None else str(spec)).lower().partition(":")
        if kind == "dla" or dla_core >= 0 or device_type is DeviceType.DLA:
            refuse("A DLA device", DLA)
        if kind not in ("gpu", "cuda") or not (index or "0").isdecimal():
            raise InputError(f"Device takes such as 'cuda:0' or gpu_id=0, not {spec or gpu_id!r}")
        self.gpu_id, self.allow_gpu_fallback = int(index or 0), allow_gpu_fallback

    def to(self, library: type) -> torch.device:
        return torch.device("cuda", self.gpu_id)

    def __repr__(self) -> str:
        return f"Device(gpu_id={self.gpu_id})"


def device_of(given: Any) -> torch.device:
    """From any form that the `device` setting takes. The oldest is a dict."""
    if isinstance(given, Mapping):  # It names a DLA core even for a GPU.
        kind = given.get("device_type", DeviceType.GPU)
        given = Device(gpu_id=given.get("gpu_id", 0), device_type=kind)
    elif isinstance(given, str) and given.lower().startswith(("gpu", "dla")):
        given = Device(given)
    return usable_device(given.gpu_id if isinstance(given, Device) else given)


def dtypes_in(given: Any) -> set[dtype]:
    several = given if isinstance(given, set | frozenset | list | tuple) else [given]
    return {dtype._from(each) for each in several}


def precision_of(name: str, given: Any) -> str | None:
    """The narrowest float of one dtype or several, as Cupola names it. None if that is float32."""
    allowed = dtypes_in(given)
    if dtype.f4 in allowed:
        refuse(f"{name} with {dtype.f4.value}", FP4)
    return "fp16" if dtype.f16 in allowed else "bf16" if dtype.bf16 in allowed else None
