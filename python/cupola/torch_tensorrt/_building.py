"""From Torch-TensorRT's arguments to a call of `cupola.compile`."""

import copy
import itertools
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

import cupola
from cupola import coverage
from cupola.base.torch_private import copy_sharing_tensors, pytree
from cupola.capture import torchscript
from cupola.capture.export import export
from cupola.capture.inputs import Arguments, usable_device
from cupola.capture.isolation import trial_run
from cupola.torch_tensorrt import _shape_tensors, logging
from cupola.torch_tensorrt._caches import caches
from cupola.torch_tensorrt._input import Input
from cupola.torch_tensorrt._module import TorchTensorRTModule, adopted
from cupola.torch_tensorrt._settings import Settings

Call = tuple[Any, Mapping[str, Any] | None]  # Positional and keyword arguments.

# Each is shown every module that is built.
observers: list[Callable[[TorchTensorRTModule], None]] = []


def compile_ahead(source: Any, call: Call, settings: Settings) -> Any:
    by_position: list[str] = []
    if isinstance(source, ExportedProgram):
        call, by_position = _as_exported(source, call)
    model, (args, kwargs) = placed(source, call, settings.device)
    if settings.dryrun:
        _dry_run(model, args, kwargs, settings)
        return model.module() if isinstance(model, ExportedProgram) else model
    compiled = build(settings, model, args, kwargs, dynamic_shapes=settings.dynamic_shapes)
    if by_position:
        compiled._executor.interface.signature.positional.extend(by_position)
        compiled._run_on(compiled._executor)
    if _shape_tensors.are_among(call):
        _shape_tensors.take_integers(compiled)
    if settings.offload_module_to_cpu:
        for tensor in _weights(source):
            tensor.data = tensor.data.cpu()
    return compiled


def _as_exported(program: ExportedProgram, call: Call) -> tuple[Call, list[str]]:
    """The call with the program's keywords as such, and those of them that it had by position."""
    leaves = range(program.call_spec.in_spec.num_leaves)
    positional, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    args, kwargs = call[0], dict(call[1] or {})
    if args is None or len(args) <= len(positional):
        return call, []
    args, rest = args[: len(positional)], args[len(positional) :]
    missing = [name for name in keywords if name not in kwargs]
    if len(rest) == 1 and isinstance(rest[0], Mapping) and rest[0].keys() == set(missing):
        return (args, kwargs | dict(rest[0])), []
    if len(rest) != len(missing):
        return call, []
    return (args, kwargs | dict(zip(missing, rest, strict=True))), missing


def build(
    settings: Settings, model: Any, args: Any, kwargs: Any = None, **options: Any
) -> TorchTensorRTModule:
    options |= {"quantize": settings.quantize, "calibration": settings.calibrator}
    with logging._filtered(), caches(settings.engine_cache_dir, settings.timing_cache_path):
        compiled = adopted(cupola.compile(model, args, kwargs, **settings.options, **options))
        if (needed := compiled.report.memory.workspace) > settings.workspace_size > 0:
            warnings.warn(
                f"The fastest kernels take {needed} bytes of scratch memory, which is more than "
                f"workspace_size={settings.workspace_size}.",
                stacklevel=4,
            )
    if settings.debug:
        print(compiled.report, file=sys.stderr)
    else:
        logging.log(logging.Level.Info, compiled.report)
    for observe in observers:
        observe(compiled)
    return compiled


def exported(
    source: nn.Module, call: Call, device: torch.device | None, dynamic_shapes: Any
) -> ExportedProgram:
    model, (args, kwargs) = placed(source, call, device)
    model = torchscript.as_module(model)
    arguments = Arguments(args or (), kwargs, _weights(model))
    program = export(model, arguments, dynamic_shapes)
    program.example_inputs = arguments.args, arguments.kwargs
    return program


def choose_device(model: Any, call: Call, wanted: torch.device | None) -> torch.device:
    """The GPU that the model or the inputs are on, else the current one, else the CPU."""
    tensors = itertools.chain(_weights(model), pytree.tree_leaves(call))
    in_use = (x.device for x in tensors if isinstance(x, torch.Tensor) and x.is_cuda)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return wanted or next(in_use, None) or usable_device(default)


@torch.no_grad()  # Or a copy of TorchScript's weights would have a history.
def placed(model: Any, call: Call, wanted: torch.device | None) -> tuple[Any, Call]:
    """The model, or a copy, and its arguments in Cupola's terms, all on one device."""
    call = call[0], dict(call[1]) if isinstance(call[1], Mapping) else call[1]
    device = choose_device(model, call, wanted)

    def convert(leaf: Any) -> Any:
        return leaf._for_cupola(device) if isinstance(leaf, Input) else leaf.to(device)

    has_shape_tensors = _shape_tensors.are_among(call)
    call = pytree.tree_map_only((Input, torch.Tensor), convert, call)
    if isinstance(model, ExportedProgram):
        values = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
        if all(x.device != device for x in values if isinstance(x, torch.Tensor)):
            model = _moved(model, device)
    elif weights := _weights(model):
        if all(x.device != device for x in weights):
            model = _copy_of(model).to(device)
        if not has_shape_tensors:
            model = _in_dtype_of_inputs(model, call)
    return _shape_tensors.taking_carriers(model) if has_shape_tensors else model, call


def _moved(program: ExportedProgram, device: torch.device) -> ExportedProgram:
    """PyTorch's pass works in place, and its deep copy renames an argument called `input`."""
    moved = copy_sharing_tensors(program)
    for node, original in zip(moved.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name
    moved = move_to_device_pass(moved, device)
    for node in moved.graph.nodes:  # The pass names the device by a string.
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        elif node.target is torch.ops.aten.to.device:
            node.update_arg(1, device)
    moved.graph_module.recompile()
    return moved


def _copy_of(model: nn.Module) -> nn.Module:
    """`weight_norm` leaves a tensor with a history on its module, which `deepcopy` refuses."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    results = (x for x in attributes if isinstance(x, torch.Tensor) and not x.is_leaf)
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in results})


def _weights(model: Any) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()] if hasattr(model, "buffers") else []


def _in_dtype_of_inputs(model: nn.Module, call: Call) -> nn.Module:
    """TensorRT converts a float32 model that is given float16 inputs, where PyTorch would fail."""
    given, own = (
        {x.dtype for x in leaves if getattr(getattr(x, "dtype", None), "is_floating_point", False)}
        for leaves in (pytree.tree_leaves(call), _weights(model))
    )
    if len(given) != 1 or len(own) != 1 or given == own:
        return model
    trial = _copy_of(model)
    arguments = Arguments(call[0] or (), call[1], _weights(model))
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, (arguments.args, arguments.kwargs)
    )
    try:
        with trial_run(trial, arguments.device):
            trial(*args, **kwargs)
    except RuntimeError:
        return _copy_of(model).to(given.pop())
    return model


def _dry_run(model: Any, args: Any, kwargs: Any, settings: Settings) -> None:
    chosen = {name: settings.options[name] for name in coverage.OPTIONS}
    found = coverage.of(model, args, kwargs, dynamic_shapes=settings.dynamic_shapes, **chosen)
    print(found)
    if not isinstance(settings.dryrun, int):
        path = Path(settings.dryrun).expanduser()
        if path.exists():
            warnings.warn(f"{path} exists, and is left as it is.", stacklevel=4)
        else:
            path.write_text(f"{found}\n", "utf-8")
