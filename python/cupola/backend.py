"""`torch.compile(model, backend="cupola")`, which finds `backend` through an entry point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from cupola.compiler import compile
from cupola.dynamo import submodules
from cupola.dynamo.calibration import calibrated
from cupola.dynamo.graph import CompiledGraph
from cupola.errors import InputError
from cupola.options import MAX_ERROR, Options, Quantize, parse_switch, reject_unknown

_OPTIONS = (
    *("precision", "optimization_level", "fallback", "torch_executed_ops"),
    *("torch_executed_modules", "verify", "freeze", "quantize", "calibration", "max_error"),
)
_LEVELS = {"default": 3, "reduce-overhead": 3, "max-autotune": 5, "max-autotune-no-cudagraphs": 5}


def level_of(mode: str) -> int:
    if mode not in _LEVELS:
        raise InputError(f"mode must be one of {', '.join(_LEVELS)}, not {mode!r}")
    return _LEVELS[mode]


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """Checks the options. The engine is built at the first call, which has the real tensors."""
    given = {"optimization_level": level_of(mode), "fallback": True, **(options or {})}
    reject_unknown(given, _OPTIONS, 'torch.compile(backend="cupola")')
    freeze = parse_switch("freeze", given.pop("freeze", False))
    verify = parse_switch("verify", given.pop("verify", False))
    calibration, max_error = given.pop("calibration", None), given.pop("max_error", MAX_ERROR)
    quantize = Quantize.parse(given.pop("quantize", None), calibration, max_error)
    given |= submodules.for_graph(graph.graph, Options.parse(**given))
    build = functools.partial(compile, **given, quantize=quantize, verify=verify)
    return CompiledGraph(
        graph, calibrated(build, calibration), freeze=freeze, gives_way=given["fallback"]
    ).run
