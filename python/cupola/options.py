"""Checks the options of `compile`, and puts each in its one internal spelling."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from cupola.errors import InputError

_OPTIONS = ("kwargs", "precision", "optimization_level", "dynamic_shapes", "target", "verify")
_PRECISIONS = {
    **dict.fromkeys(("fp32", "float32", "f32", "float"), "fp32"),
    **dict.fromkeys(("tf32", "tfloat32"), "tf32"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}
_OLDEST_GPU = 75


@dataclass(frozen=True)
class TF32:
    """Which float32 layers may round their operands to TF32. Attention follows `matmul`."""

    matmul: bool = False
    convolution: bool = False

    @staticmethod
    def of_pytorch() -> "TF32":
        # The older `allow_tf32` switches write through to these, and can raise when read.
        backends = torch.backends
        return TF32(
            backends.cuda.matmul.fp32_precision == "tf32",
            backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        )


def choose_tf32(precision: str | None, architecture: str) -> TF32:
    if architecture == "cpu":
        return TF32()
    if precision is None:
        return TF32.of_pytorch()
    return TF32(precision == "tf32", precision == "tf32")


def reject_unknown(names: Iterable[str]) -> None:
    for name in names:
        nearest = difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.5)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else f"It takes {', '.join(_OPTIONS)}."
        raise TypeError(f"compile() got an unexpected keyword argument '{name}'. {hint}")


def parse_precision(precision: object) -> str | None:
    if precision is None:
        return None
    try:
        return _PRECISIONS[str(precision).lower().removeprefix("torch.")]
    except KeyError:
        raise InputError(
            f"precision must be None, 'fp32', 'tf32', 'fp16' or 'bf16', not {precision!r}"
        ) from None


def parse_level(level: object) -> int:
    if isinstance(level, bool) or not isinstance(level, int) or not 0 <= level <= 5:
        raise InputError(f"optimization_level must be an integer from 0 to 5, not {level!r}")
    return level


def parse_verify(verify: object) -> bool:
    if not isinstance(verify, bool):
        raise InputError(f"verify must be True or False, not {verify!r}")
    return verify


def parse_target(target: object) -> str | None:
    """Gives "cpu", or "sm_90" and the like, less any suffix: the core adds the one it needs."""
    if target is None:
        return None
    text = str(target).lower()
    if text == "cpu":
        return text
    match = re.fullmatch(r"sm_?([1-9]\d{1,2})[af]?", text)
    if not match:
        raise InputError(
            f"target must be a GPU architecture such as 'sm_90', or 'cpu', not {target!r}. "
            "To compile for a GPU in this machine, move the model and its inputs there"
        )
    if int(match[1]) < _OLDEST_GPU:
        raise InputError(f"target {target!r} is too old: Cupola needs sm_{_OLDEST_GPU} or later")
    return f"sm_{match[1]}"


def architecture_of(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"
