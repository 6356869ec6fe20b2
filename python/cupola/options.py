"""Checks the options of `compile`, and puts each in its one internal spelling."""

import difflib
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import nn

from cupola.base.torch_private import OpOverload, OpOverloadPacket, overload_name_of
from cupola.errors import InputError

_PRECISIONS = {
    **dict.fromkeys(("fp32", "float32", "f32", "float"), "fp32"),
    **dict.fromkeys(("tf32", "tfloat32"), "tf32"),
    **dict.fromkeys(("fp16", "float16", "f16", "half"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}
_MODES = ("int8", "fp8", "int8-weights", "fp8-weights", "int4-weights")
MAX_ERROR = 0.1
_OLDEST_GPU = 75
# Core ATen's names for ops that the engine keeps whole, and so meets under other names.
_KEPT_WHOLE = {
    "aten.convolution": [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)],
    "aten.addmm": ["linear"],
    "aten.mm": ["linear", "matmul"],
    "aten.bmm": ["matmul"],
    "aten._softmax": ["softmax"],
    "aten._log_softmax": ["log_softmax"],
    "aten._native_batch_norm_legit_no_training": ["batch_norm"],
    "aten.native_layer_norm": ["layer_norm"],
    "aten.native_group_norm": ["group_norm"],
    "aten.max_pool2d_with_indices": ["max_pool2d"],
    "aten._adaptive_avg_pool2d": ["adaptive_avg_pool2d"],
}


@dataclass(frozen=True)
class Submodules:
    """An entry of `torch_executed_modules`: a class, or the name of a submodule or of a class.

    It goes by names alone, as a program has nothing else left of its modules.
    """

    entry: str | type[nn.Module]

    def __str__(self) -> str:
        return self.entry if isinstance(self.entry, str) else class_name(self.entry)

    def has(self, path: str, cls: str) -> bool:
        """Whether it covers the submodule at `path`, whose class has the `class_name` `cls`."""
        if isinstance(self.entry, type):
            return cls in map(class_name, _with_subclasses(self.entry))
        # A package may show a class that lies deeper in it, as `torch.nn.Conv2d` does.
        package, dot, name = self.entry.rpartition(".")
        is_class = cls.rpartition(".")[2] == name and cls.startswith(package + dot)
        return is_class or f"{path}.".startswith(f"{self.entry}.")


def class_name(cls: type) -> str:
    """As export records it."""
    return f"{cls.__module__}.{cls.__qualname__}"


def _with_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclass: type
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


@dataclass(frozen=True)
class Generation:
    """The limits of what a compiled model's `generate` takes.

    Attributes:
        max_batch: The sequences of a request, with each beam counted.
        max_length: The tokens of a sequence, its prompt included. By default the model's own limit.
    """

    max_batch: int = 1
    max_length: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_batch", 1), ("max_length", 2)):
            value = getattr(self, name)
            if not ((type(value) is int and value >= least) or (value is None and least > 1)):
                raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


@dataclass(frozen=True)
class Options:
    """`torch_executed_ops` has the overloads that each name stands for.

    `without` has rewrites to leave out. Only `verify` sets it.
    `live` has the `memory.identity` of each tensor that engines are to read where it lies.
    With `is_piece`, those belong to a copy of the model that `compile` has made itself.
    An engine that `shares_weights` with others reads large ones as they lie.
    """

    precision: str | None
    level: int
    fallback: bool
    torch_executed_ops: dict[str, set[OpOverload]]
    target: str | None
    torch_executed_modules: tuple["Submodules", ...] = ()
    without: tuple[str, ...] = ()
    live: frozenset[object] = frozenset()
    is_piece: bool = False
    shares_weights: bool = False

    @staticmethod
    def parse(
        precision: object = None,
        optimization_level: object = 3,
        fallback: object = True,
        torch_executed_ops: object = (),
        target: object = None,
        torch_executed_modules: object = (),
    ) -> "Options":
        return Options(
            _parse_precision(precision),
            _parse_level(optimization_level),
            parse_switch("fallback", fallback),
            _parse_ops(torch_executed_ops),
            _parse_target(target),
            _parse_modules(torch_executed_modules),
        )

    def leaves_to_pytorch(self, op: object) -> bool:
        return any(op in overloads for overloads in self.torch_executed_ops.values())


@dataclass(frozen=True)
class Quantize:
    """The options `quantize` and `max_error`.

    If it `defers`, a model that came quantised is left as it is, as TensorRT leaves one.
    """

    mode: str
    max_error: float | None = MAX_ERROR
    defers: bool = False

    @staticmethod
    def parse(
        quantize: object = None, calibration: object = None, max_error: object = MAX_ERROR
    ) -> "Quantize | None":
        if isinstance(quantize, Quantize):
            return quantize
        most = _parse_max_error(max_error)
        if quantize is None:
            if calibration is not None:
                raise InputError("calibration has no use without quantize, such as quantize='int8'")
            return None
        mode = str(quantize).strip().lower().removeprefix("torch.").replace("_", "-")
        mode = "fp8" if mode == "float8-e4m3fn" else mode
        if mode not in _MODES:
            choices = ", ".join(map(repr, _MODES))
            raise InputError(f"quantize must be None or one of {choices}, not {quantize!r}")
        return Quantize(mode, most)

    @property
    def format(self) -> str:
        return self.mode.removesuffix("-weights")

    @property
    def takes_activations(self) -> bool:
        return self.mode == self.format


@dataclass(frozen=True)
class TF32:
    """Which float32 layers may round their operands to TF32. Attention follows `matmul`."""

    matmul: bool = False
    convolution: bool = False
    recurrent: bool = False

    @staticmethod
    def of_pytorch() -> "TF32":
        # The older `allow_tf32` switches write through to these, and can raise when read.
        backends = torch.backends
        return TF32(
            backends.cuda.matmul.fp32_precision == "tf32",
            backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
            backends.cudnn.rnn.fp32_precision == "tf32",  # type: ignore[attr-defined]
        )


def choose_tf32(precision: str | None, architecture: str) -> TF32:
    if architecture == "cpu":
        return TF32()
    if precision is None:
        return TF32.of_pytorch()
    return TF32(*[precision == "tf32"] * 3)


def reject_unknown(names: Iterable[str], known: Sequence[str], taker: str) -> None:
    for name in sorted(set(names) - set(known)):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else f"It takes {', '.join(known)}."
        raise TypeError(f"{taker} got an unexpected keyword argument '{name}'. {hint}")


def _parse_precision(precision: object) -> str | None:
    if precision is None:
        return None
    try:
        return _PRECISIONS[str(precision).lower().removeprefix("torch.")]
    except KeyError:
        raise InputError(
            f"precision must be None, 'fp32', 'tf32', 'fp16' or 'bf16', not {precision!r}"
        ) from None


def _parse_max_error(given: object) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, Real) or not float(given) > 0:
        raise InputError(f"max_error must be a positive number or None, not {given!r}")
    return float(given) if math.isfinite(given) else None


def _parse_level(level: object) -> int:
    if isinstance(level, bool) or not isinstance(level, int) or not 0 <= level <= 5:
        raise InputError(f"optimization_level must be an integer from 0 to 5, not {level!r}")
    return level


def parse_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return value


def _parse_ops(ops: object) -> dict[str, set[OpOverload]]:
    if isinstance(ops, str | OpOverload | OpOverloadPacket) or not isinstance(ops, Iterable):
        ops = () if ops is None else [ops]
    return {str(op): _overloads_of(op) for op in map(_parse_op, ops)}


def _parse_op(given: object) -> OpOverload | OpOverloadPacket:
    op = given
    if isinstance(given, str):
        name = given.strip().removeprefix("torch.ops.").replace("::", ".")
        try:
            op = operator.attrgetter(name if "." in name else f"aten.{name}")(torch.ops)
        except (AttributeError, RuntimeError):
            op = None
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise InputError(
            f"torch_executed_ops has {given!r}, which is not an operator: give such as "
            "torch.ops.aten.relu or 'aten.relu'"
        )
    return op


def _overloads_of(op: OpOverload | OpOverloadPacket) -> set[OpOverload]:
    """With those of its in-place twin, and of the ops that PyTorch would decompose into it."""
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    namespace, name = str(packet).split(".")

    def overloads(*names: str) -> set[OpOverload]:
        found = filter(None, (getattr(getattr(torch.ops, namespace), x, None) for x in names))
        return {getattr(each, overload) for each in found for overload in each.overloads()}

    own = overloads(name, f"{name}_")
    if isinstance(op, OpOverload):
        own = {each for each in own if overload_name_of(each) == overload_name_of(op)}
    return own | overloads(*_KEPT_WHOLE.get(str(packet), ()))


def _parse_modules(given: object) -> tuple[Submodules, ...]:
    if isinstance(given, str | nn.Module) or not isinstance(given, Iterable):
        given = () if given is None else [given]
    found = []
    for entry in given:
        if isinstance(entry, str) and entry.strip():
            found.append(Submodules(entry.strip()))
        elif isinstance(entry, type) and issubclass(entry, nn.Module):
            found.append(Submodules(entry))
        else:
            what = f"a {type(entry).__name__}" if isinstance(entry, nn.Module) else repr(entry)
            raise InputError(
                f"torch_executed_modules has {what}, which is neither a submodule's name nor a "
                "class of modules: give such as 'layer1.0' or torch.nn.LSTM"
            )
    return tuple(found)


def _parse_target(target: object) -> str | None:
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
