"""What becomes of each of Torch-TensorRT's settings. docs/torch-tensorrt.md gives the reasons."""

import difflib
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from cupola.errors import InputError
from cupola.options import Options, Quantize
from cupola.torch_tensorrt._refusals import (
    CACHE,
    DISTRIBUTED,
    DLA,
    STREAMING,
    WINDOWS,
    refuse,
)
from cupola.torch_tensorrt._types import EngineCapability, device_of, dtype, dtypes_in, precision_of

# Each with its default.
HONOURED: dict[str, Any] = {
    "enabled_precisions": (),
    "precision": (),
    "calibrator": None,
    "enable_autocast": False,
    "autocast_low_precision_type": torch.float16,
    "disable_tf32": False,
    "optimization_level": 3,
    "require_full_compilation": False,
    "torch_executed_ops": (),
    "torch_executed_modules": (),
    "device": None,
    "dynamic_shapes": None,
    "workspace_size": 0,
    "immutable_weights": False,
    "offload_module_to_cpu": False,
    "pass_through_build_failures": False,
    "dryrun": False,
    "debug": False,
    "engine_cache_dir": None,
    "timing_cache_path": None,
}

# Cupola does what these ask whatever their value, or they permit what it has no need of.
ACCEPTED = (
    *("use_fp32_acc", "use_explicit_typing", "truncate_double", "truncate_long_and_double"),
    *("refit", "make_refittable", "make_refitable"),
    *("refit_identical_engine_weights", "cache_built_engines", "reuse_cached_engines"),
    *("engine_cache_size", "runtime_cache_path"),
    *("hardware_compatible", "version_compatible", "min_block_size", "use_fast_partitioner"),
    *("fallback_data_dependent_ops", "assume_dynamic_shape_support", "allow_shape_tensors"),
    *("dynamic_shapes_kernel_specialization_strategy", "use_python_runtime"),
    *("use_experimental_rt", "output_format", "strict"),
    *("prefer_deferred_runtime_asserts_over_guards", "enable_experimental_decompositions"),
    *("decompose_attention", "attn_bias_is_causal", "use_complex_decomposition"),
    *("sparse_weights", "max_aux_streams", "num_avg_timing_iters", "tiling_optimization_level"),
    *("l2_limit_for_tiling", "lazy_engine_init", "dynamically_allocate_resources"),
)

_RULES = "Cupola's mixed precision has no such rules: cast those layers in the model"
_HOST_MEMORY = "Cupola does not divide a model to fit the host's memory"
_SAFETY = "Cupola has no safety-certified or DLA kernels"

# Each with the reason, and the default that may be passed all the same, as may anything false.
REFUSED: dict[str, tuple[str, object]] = {
    "enable_weight_streaming": (STREAMING, None),
    "weight_streaming_budget": (STREAMING, None),
    "dla_sram_size": (DLA, 1 << 20),
    "dla_local_dram_size": (DLA, 1 << 30),
    "dla_global_dram_size": (DLA, 1 << 29),
    "engine_capability": (_SAFETY, EngineCapability.STANDARD),
    "capability": (_SAFETY, EngineCapability.STANDARD),
    "autocast_excluded_nodes": (_RULES, None),
    "autocast_excluded_ops": (_RULES, None),
    "autocast_max_output_threshold": (_RULES, 512),
    "autocast_max_depth_of_reduction": (_RULES, None),
    "autocast_calibration_dataloader": (_RULES, None),
    "custom_engine_cache": (CACHE, None),
    "strip_engine_weights": ("An engine file always holds its weights", None),
    "disabled_constant_fold_exclusions": ("Cupola folds constants by rules of its own", None),
    "enable_resource_partitioning": (_HOST_MEMORY, None),
    "cpu_memory_budget": (_HOST_MEMORY, None),
    "use_distributed_mode_trace": (DISTRIBUTED, None),
    "enable_cross_compile_for_windows": (WINDOWS, None),
}

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(ACCEPTED),
    "min_block_size": 1,
    **{name: default for name, (_, default) in REFUSED.items()},
    **HONOURED,
}


@dataclass(frozen=True)
class Settings:
    """`options` are for `cupola.compile`. Most others keep Torch-TensorRT's names and meanings."""

    options: dict[str, Any]
    device: torch.device | None
    dynamic_shapes: Any
    workspace_size: int
    offload_module_to_cpu: bool
    pass_through_build_failures: bool
    dryrun: Any
    debug: bool
    immutable_weights: bool = False
    engine_cache_dir: Path | None = None
    timing_cache_path: Path | None = None
    quantize: Quantize | None = None
    calibrator: Any = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Settings":
        warn_of_unknown(given, [*HONOURED, *ACCEPTED, *REFUSED], "setting")
        for name, value in given.items():
            if name in REFUSED and value and value != REFUSED[name][1]:
                refuse(name, REFUSED[name][0])
        chosen = {
            name: default if given.get(name) is None else given[name]
            for name, default in HONOURED.items()
        }
        level = chosen["optimization_level"]
        options = {
            "precision": _precision(chosen),
            "optimization_level": min(level, 5) if isinstance(level, int) else level,
            "fallback": not chosen["require_full_compilation"],
            "torch_executed_ops": _tensor_ops(chosen["torch_executed_ops"]),
            "torch_executed_modules": chosen["torch_executed_modules"] or (),
        }
        Options.parse(**options)
        if not isinstance(size := chosen["workspace_size"], Real):
            raise InputError(f"workspace_size must be a number of bytes, not {size!r}")
        if not isinstance(dryrun := chosen["dryrun"], int | str | os.PathLike):
            raise InputError(f"dryrun must be True, False or a file's path, not {dryrun!r}")
        chosen["device"] = None if chosen["device"] is None else device_of(chosen["device"])
        for name in ("engine_cache_dir", "timing_cache_path"):
            if not isinstance(path := chosen[name], str | os.PathLike | None):
                raise InputError(f"{name} must be a path, not {path!r}")
            chosen[name] = Path(path).expanduser().absolute() if path else None
        chosen["quantize"] = _quantize(chosen)
        kept = Settings.__dataclass_fields__.keys() - {"options"}
        return Settings(options, **{name: chosen[name] for name in kept})


class CompilationSettings(SimpleNamespace):
    """Checks settings, and has every one as an attribute."""

    def __init__(self, **settings: Any) -> None:
        Settings.parse(settings)
        super().__init__(**DEFAULTS | settings)


def warn_of_unknown(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in sorted(set(names) - set(known)):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        warnings.warn(
            f"'{name}' is no {what} in Torch-TensorRT, and has no effect. The nearest is "
            f"'{nearest}'.",
            stacklevel=4,
        )


def _precision(chosen: Mapping[str, Any]) -> str:
    names = ["enabled_precisions", "precision"]
    names += ["autocast_low_precision_type"] if chosen["enable_autocast"] else []
    narrow = next(filter(None, [precision_of(name, chosen[name]) for name in names]), None)
    return narrow or ("fp32" if chosen["disable_tf32"] else "tf32")


def _quantize(chosen: Mapping[str, Any]) -> Quantize | None:
    allowed = dtypes_in(chosen["enabled_precisions"]) | dtypes_in(chosen["precision"])
    mode = "int8" if dtype.i8 in allowed else "fp8" if dtype.f8 in allowed else None
    if mode is None and chosen["calibrator"] is not None:
        raise InputError("a calibrator has no use without torch.int8 in enabled_precisions")
    return None if mode is None else Quantize(mode, defers=True)


def _tensor_ops(ops: Any) -> Any:
    """Less those on TorchScript's lists and Python's numbers, which never reach an engine."""
    if not isinstance(ops, set | frozenset | list | tuple):
        return ops
    return [op for op in ops if not str(op).startswith(("prim::", "<built-in function"))]
