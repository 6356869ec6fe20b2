"""A model's file, and the arguments to compile it for."""

import importlib
import inspect
import os
import sys
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from cupola.base.torch_private import pytree
from cupola.capture import describe, model_files, torchscript
from cupola.capture.inputs import Input, usable_device
from cupola.capture.premises import premises_of
from cupola.capture.refusals import brief
from cupola.cli import examples
from cupola.cli.examples import Slot
from cupola.cli.outcome import say, working
from cupola.errors import InputError
from cupola.options import MAX_ERROR, Options, Quantize
from cupola.quantize.calls import Call
from cupola.runtime.formats import Kind


@dataclass(frozen=True)
class Model:
    """What `cupola.compile` takes."""

    source: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    calibration: list[Call] | None = None

    def calibrated(self, files: list[str], slots: list[Slot]) -> "Model":
        """`slots` are those of its tensors, in order."""

        def call_in(number: int, file: str) -> Call:
            tensors, kinds = iter(examples.calibration_in(file, slots)), (torch.Tensor, Input)
            given = pytree.tree_map_only(kinds, lambda _: next(tensors), (self.args, self.kwargs))
            return Call(number, *given)

        return replace(self, calibration=[call_in(*each) for each in enumerate(files)] or None)


def build_options(arguments: Namespace) -> dict[str, Any]:
    """The options of `cupola.compile`, checked before any time is spent."""
    import_all(arguments.imports)
    level = arguments.optimization_level
    options = {
        "precision": arguments.precision,
        "optimization_level": 3 if level is None else level,
        "fallback": not arguments.no_fallback,
        "torch_executed_ops": arguments.torch_executed_ops,
        "torch_executed_modules": arguments.torch_executed_modules,
        "target": getattr(arguments, "target", None),
    }
    return options | {"target": Options.parse(**options).target, "quantize": _quantize(arguments)}


def _quantize(arguments: Namespace) -> Quantize | None:
    option = Quantize.parse(arguments.quantize, max_error=arguments.max_error or MAX_ERROR)
    if option is None and (arguments.calibration or arguments.max_error):
        raise InputError("--calibration and --max-error have no use without --quantize")
    return option and replace(option, defers=arguments.int8 or arguments.fp8)


def import_all(names: list[str]) -> None:
    if names and "" not in sys.path:
        sys.path.append("")  # The user's own modules, as under `python -m`.
    for name in names:
        if os.sep in name or (name.endswith(".py") and os.path.isfile(name)):
            raise InputError(
                f"--import takes a module's name, as 'import' does, not the file {name}"
            )
        try:
            importlib.import_module(name)
        except Exception as error:  # It runs the user's code.
            raise InputError(f"cannot import {name}: {brief(error)}") from error


def choose_device(wanted: str | None, target: str | None) -> torch.device:
    if wanted is not None:
        return usable_device(f"cuda:{wanted}" if wanted.isdecimal() else wanted.lower())
    if target != "cpu" and torch.cuda.is_available():
        return usable_device("cuda")
    if target is None:
        say("There is no GPU here, so this is for the CPU. 'cupola doctor' says why.")
    return torch.device("cpu")


def read(arguments: Namespace, kind: Kind, device: torch.device) -> Model:
    with working(f"Reading {arguments.file}"):
        source = model_files.load(arguments.file, kind, device)
    if isinstance(source, ExportedProgram):
        return _with_program_inputs(source, arguments, device)
    return _with_script_inputs(source, arguments, device)


def _with_program_inputs(
    program: ExportedProgram, arguments: Namespace, device: torch.device
) -> Model:
    specs = program.graph_signature.input_specs
    leaves: list[Any] = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    saved = pytree.tree_leaves(program.example_inputs or [None] * len(leaves))
    tensors = [
        pair for pair in zip(leaves, saved, strict=True) if isinstance(pair[0], TensorArgument)
    ]
    slots = []
    names = describe.signature_of(program, None, premises_of(program)).input_names()
    for name, (leaf, example) in zip(names, tensors, strict=True):
        value: Any = values[leaf.name]
        shape = [size if isinstance(size, int) else size.node.hint for size in value.shape]
        has_values = type(example) is torch.Tensor and not example.is_meta
        fixed = [axis for axis, size in enumerate(value.shape) if isinstance(size, int)]
        slots.append(Slot(name, value.dtype, shape, example if has_values else None, False, fixed))
    filled = iter(examples.fill(slots, arguments, device).values())
    leaves = [next(filled) if isinstance(x, TensorArgument) else x.value for x in leaves]
    model = Model(program, *pytree.tree_unflatten(leaves, program.call_spec.in_spec))
    return model.calibrated(arguments.calibration, slots)


def _with_script_inputs(script: Any, arguments: Namespace, device: torch.device) -> Model:
    mirror = torchscript.as_module(script)
    reads = (node.s("name") for node in script.inlined_graph.findAllNodes("prim::GetAttr"))
    if mirror.training and "training" in reads:  # A trace has fixed its mode for good.
        say("The module was saved in training mode, and is compiled as after eval().")
        script.eval()
    names = list(inspect.signature(mirror.forward).parameters)
    slots = []
    for name, parameter in zip(names, script.forward.schema.arguments[1:], strict=True):
        if str(parameter.type) in ("Tensor", "Optional[Tensor]"):
            slots.append(Slot(name, is_optional=parameter.has_default_value()))
        elif not parameter.has_default_value():
            raise InputError(
                f"the argument '{name}' is a {parameter.type}, and the command line can give only "
                "tensors: use cupola.compile in Python"
            )
    if traced := model_files.traced_types(arguments.file):
        slots = [replace(x, shape=s, dtype=d) for x, (s, d) in zip(slots, traced, strict=True)]
    filled = examples.fill(slots, arguments, device)
    dtype = next((x.dtype for x in mirror.parameters() if x.is_floating_point()), torch.float32)
    for name, value in filled.items():  # NumPy's floats are 64 bits wide unless told otherwise.
        if isinstance(value, torch.Tensor) and value.dtype == torch.float64 and not traced:
            filled[name] = examples.converted(name, value, dtype)
    count = next((index for index, name in enumerate(names) if name not in filled), len(names))
    given = [slot for slot in slots if slot.name in filled]
    model = Model(script, tuple(filled.pop(name) for name in names[:count]), filled)
    return model.calibrated(arguments.calibration, given)
