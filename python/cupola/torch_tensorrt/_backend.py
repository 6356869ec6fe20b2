"""The back ends of `torch.compile` that Torch-TensorRT registers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from cupola.backend import level_of
from cupola.base.torch_private import register_backend
from cupola.dynamo import submodules
from cupola.dynamo.calibration import calibrated
from cupola.dynamo.graph import CompiledGraph
from cupola.options import Options
from cupola.torch_tensorrt._building import build
from cupola.torch_tensorrt._refusals import refuse
from cupola.torch_tensorrt._settings import Settings

NAMES = ("tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten")


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    settings = Settings.parse({"optimization_level": level_of(mode), **(options or {})})
    for name in ("dryrun", "dynamic_shapes"):
        if getattr(settings, name):
            refuse(f"{name} under torch.compile", "Use torch_tensorrt.compile with ir='dynamo'")
    if settings.offload_module_to_cpu:
        warnings.warn(
            "offload_module_to_cpu has no effect under torch.compile, whose graphs read the "
            "model's own weights.",
            stacklevel=2,
        )
    chosen = submodules.for_graph(graph.graph, Options.parse(**settings.options))
    calibrator = settings.calibrator
    settings = dataclasses.replace(settings, options=settings.options | chosen, calibrator=None)
    gives_way = settings.options["fallback"] and not settings.pass_through_build_failures
    compile = calibrated(functools.partial(build, settings, verify=False), calibrator)
    return CompiledGraph(graph, compile, freeze=settings.immutable_weights, gives_way=gives_way).run


def register() -> None:
    """Takes the names over, even from a Torch-TensorRT that has been imported."""
    for name in NAMES:
        register_backend(backend, name)
