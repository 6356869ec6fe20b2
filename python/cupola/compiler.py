"""`compile`: the way from a model to a compiled module."""

import json
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from cupola import _core, capture, options
from cupola.errors import InputError, UnsupportedError
from cupola.inputs import Arguments, Example, Input
from cupola.interface import Interface
from cupola.lower import Lowered, lower, traced_inputs
from cupola.module import CompiledModule
from cupola.options import TF32
from cupola.progress import progress_bar
from cupola.report import Report
from cupola.signature import Signature
from cupola.sizes import Sizes
from cupola.verify import compare, tolerance

_HALVES = {"fp16": ("f16", torch.float16), "bf16": ("bf16", torch.bfloat16)}


def compile(
    model: nn.Module | ExportedProgram,
    inputs: Sequence[object] | torch.Tensor | Input | None = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    precision: str | torch.dtype | None = None,
    optimization_level: int = 3,
    dynamic_shapes: Any = None,
    target: str | None = None,
    verify: bool = True,
    **unknown: object,
) -> CompiledModule:
    """Compiles a model for inference. The result is called as the model is.

    Args:
        model: Left as it is: the engine holds its own copy of the weights.
        inputs: The positional arguments of one call, with a tensor or an `Input` for each tensor.
            Those that are not tensors become constants. An exported program has its own by default.
        kwargs: The keyword arguments of that call.
        precision: "fp32", "tf32", "fp16" or "bf16": how to compute float32 layers. Inputs and
            outputs keep their dtypes. By default TF32 is used where PyTorch's switches allow it.
        optimization_level: From 0, which times nothing, to 5, which searches longest.
        dynamic_shapes: As for `torch.export.export`.
        target: "sm_90" and the like, to build for a GPU other than the inputs' device.
        verify: Whether to compare error and time with PyTorch's, for the report.

    Raises:
        InputError: An option or an example is wrong.
        UnsupportedError: The model has ops that the engine lacks. All are listed.
    """
    start = time.perf_counter()
    options.reject_unknown(unknown)
    precision = options.parse_precision(precision)
    level = options.parse_level(optimization_level)
    target = options.parse_target(target)
    verify = options.parse_verify(verify)

    program, arguments = _capture(model, inputs, kwargs, dynamic_shapes)
    local = options.architecture_of(arguments.device)
    target = target or local
    device = str(arguments.device) if target == local else "cpu" if target == "cpu" else None
    signature = Signature.of(program, model if isinstance(model, nn.Module) else None)
    lowered, interface, usual = _translate(
        program, signature, arguments, options.choose_tf32(precision, target)
    )

    half_name, half = _HALVES.get(precision or "", (None, torch.float32))
    with progress_bar() as progress:
        engine = _core.compile(
            lowered.graph,
            lowered.weights,
            state_keys=lowered.state_keys,
            input_names=signature.input_names(),
            usual=usual,
            device=device,
            target=None if device else target,
            precision=half_name,
            level=level,
            progress=progress,
        )
    compiled = CompiledModule(engine, interface, Report.of(json.loads(engine.describe())))

    if verify and target != local:
        notice = f"Not verified: the engine is for {target}, and the inputs are on {local}."
        compiled.report.notices.append(notice)
    elif verify:
        dtypes = {half, *lowered.dtypes}
        if local != "cpu" and (precision == "tf32" or TF32.of_pytorch() != TF32()):
            dtypes.add(torch.float16)  # TF32 has its mantissa.
        _verify(compiled, model, arguments, tolerance(dtypes))
    compiled.report = replace(compiled.report, build_seconds=time.perf_counter() - start)
    return compiled


def _capture(
    model: object, inputs: object, kwargs: object, dynamic_shapes: Any
) -> tuple[ExportedProgram, Arguments]:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram has its shapes: pass dynamic_shapes to export")
        if inputs is None and kwargs is None:
            inputs, kwargs = model.example_inputs or (None, None)
        state = list(model.state_dict.values())
    elif isinstance(model, CompiledModule):
        raise InputError("the model is already compiled: pass the module it was made from")
    elif isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("TorchScript is not supported: compile the module it was made from")
    elif isinstance(model, nn.Module):
        state = [*model.parameters(), *model.buffers()]
    else:
        raise TypeError(
            f"compile() takes an nn.Module or an ExportedProgram, not a {type(model).__name__}"
        )
    if inputs is None and kwargs is None:
        raise InputError("compile() needs example inputs, as in cupola.compile(model, (x,))")
    arguments = Arguments(() if inputs is None else inputs, kwargs, state)
    if isinstance(model, ExportedProgram):
        return model, arguments
    return capture.export(model, arguments, dynamic_shapes), arguments


def _translate(
    program: ExportedProgram, signature: Signature, arguments: Arguments, tf32: TF32
) -> tuple[Lowered, Interface, dict[str, int]]:
    """The graph, how to call it, and the dynamic sizes to tune it at."""
    examples = []
    tensors = signature.bind(arguments.args, arguments.kwargs)
    for name, tensor in zip(signature.input_names(), tensors, strict=True):
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"'{name}' must be a tensor, not a {type(tensor).__name__}")
        examples.append(Example(name, tensor, arguments.spec_of(tensor)))

    program = capture.decompose(program, arguments.device)
    sizes = Sizes(program, traced_inputs(program), examples)
    lowered = lower(program, sizes, tf32)
    interface = Interface(
        signature,
        lowered.result,
        [str(example.tensor.dtype).removeprefix("torch.") for example in examples],
        [str(dtype).removeprefix("torch.") for dtype in lowered.output_dtypes],
        sizes.sources,
        sizes.conditions,
    )
    return lowered, interface, sizes.usual


def _verify(
    compiled: CompiledModule, model: nn.Module | ExportedProgram, arguments: Arguments, limit: float
) -> None:
    """Adds the comparison with eager PyTorch to the report."""
    eager = model.module() if isinstance(model, ExportedProgram) else model
    try:
        comparison = compare(compiled, eager, arguments)
    except (torch.OutOfMemoryError, MemoryError):
        compiled.report.notices.append("Not verified: too little memory to run PyTorch as well.")
        return
    compiled.report = replace(compiled.report, comparison=comparison)
    if comparison.error > limit:
        notice = (
            f"The engine's result differs from PyTorch's by {comparison.error:.2g}, where rounding "
            f"should explain at most {limit:g}. Check its outputs before relying on it."
        )
        compiled.report.notices.append(notice)
        warnings.warn(notice, stacklevel=3)
