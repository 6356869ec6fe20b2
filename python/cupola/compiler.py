"""`compile`: the way from a model to a compiled module."""

import functools
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.export import ExportedProgram

from cupola.base import memory, subclasses
from cupola.base.torch_private import module_of, pytree
from cupola.build.build import Built, Prepared, prepare
from cupola.build.cases import cases_of
from cupola.build.gaps import Gaps
from cupola.build.join import Joint
from cupola.build.sketch import Sketch, sketch_of
from cupola.capture import attributes, offloaded, torchscript
from cupola.capture.differentiation import BackwardPassError, with_backward_passes
from cupola.capture.export import TURN, export, refuse_merged_inputs, try_model
from cupola.capture.inputs import Arguments, Input
from cupola.capture.records import dataclasses_opened
from cupola.capture.refusals import CaptureError
from cupola.capture.triton_calls import Attempt
from cupola.errors import InputError, UnsupportedError
from cupola.module import CompiledModule
from cupola.options import (
    MAX_ERROR,
    Generation,
    Options,
    Quantize,
    architecture_of,
    parse_switch,
    reject_unknown,
)
from cupola.piecewise.build import compile_pieces, cover_pieces, refuse_rounded_sizes
from cupola.quantize import calls
from cupola.quantize.generation import PartCompiler
from cupola.quantize.observe import Observed, observe_model
from cupola.quantize.quantizer import Calibrated, Quantizer
from cupola.report.data import Fallback
from cupola.verify.check import check, check_other

_OPTIONS = (
    *("kwargs", "precision", "optimization_level", "fallback", "torch_executed_ops"),
    *("torch_executed_modules", "dynamic_shapes", "target", "verify"),
    *("quantize", "calibration", "max_error"),
)


def compile(
    model: nn.Module | ExportedProgram,
    inputs: Sequence[object] | torch.Tensor | Input | Generation | None = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    precision: str | torch.dtype | None = None,
    quantize: str | Quantize | None = None,
    calibration: Iterable[object] | None = None,
    max_error: float | None = MAX_ERROR,
    optimization_level: int = 3,
    fallback: bool = True,
    torch_executed_ops: Collection[object] = (),
    torch_executed_modules: Collection[str | type[nn.Module]] = (),
    dynamic_shapes: Any = None,
    target: str | None = None,
    verify: bool = True,
    _live: Collection[torch.Tensor] = (),
    _sketches: list[Sketch] | None = None,
    _observed: Observed | None = None,
    **unknown: object,
) -> CompiledModule:
    """Compiles a model for inference. The result is called as the model is.

    Args:
        model: Left as it is: the result holds its own copy of the weights and of the state.
        inputs: The positional arguments of one call, with a tensor or an `Input` for each tensor.
            Those that are not tensors become constants. An exported program has its own by default.
            With a `Generation`, the result has a transformers model's `generate`.
        kwargs: The keyword arguments of that call.
        precision: "fp32", "tf32", "fp16" or "bf16": how to compute float32 layers. Inputs and
            outputs keep their dtypes. By default TF32 is used where PyTorch's switches allow it.
        quantize: "int8" or "fp8" for weights and activations; "int8-weights", "fp8-weights" or
            "int4-weights" for weights alone. `precision` governs the rest.
        calibration: Real calls for `quantize` to take scales from and to measure on, such as a
            `DataLoader`. Each is a tensor, a tuple or a dict of keywords.
        max_error: The relative L2 distance from the model that `quantize` may cause. The most
            sensitive layers stay in floats until it holds. None quantises every layer that gains.
        optimization_level: From 0, which times nothing, to 5, which searches longest.
        fallback: Whether what the engine cannot run stays in PyTorch, with a warning. So does the
            Python of a model that export cannot capture, around engines for its submodules.
        torch_executed_ops: Ops to leave in PyTorch, such as `torch.ops.aten.relu` or "aten.relu".
        torch_executed_modules: Submodules to leave in PyTorch, by name or by class.
        dynamic_shapes: As for `torch.export.export`.
        target: "sm_90" and the like, to build for a GPU other than the inputs' device.
        verify: Whether to compare error and time with PyTorch's, and profile, for the report. A
            wrong engine is built again or refused. On a GPU, with `fallback`, parts that make the
            result slower than eager stay in PyTorch.
        _live: Private. Weights that the result is to read from these tensors, and not copy.
        _sketches: Private. Gets a sketch of each case that is built.
        _observed: Private. What calibration showed, if the model is a part of another.

    Raises:
        InputError: An option, an example or a call of `calibration` is wrong.
        UnsupportedError: The model cannot be captured; or `fallback` is off and it has ops that
            the engine lacks, all of which are listed; or `verify` finds no build that is right.
    """
    start = time.perf_counter()
    reject_unknown(unknown, _OPTIONS, "compile()")
    options = Options.parse(
        precision, optimization_level, fallback, torch_executed_ops, target, torch_executed_modules
    )
    live = (inner for tensor in _live for inner in subclasses.inner_tensors(tensor))
    options = replace(options, live=frozenset(map(memory.identity, live)))
    verify, quantizer = parse_switch("verify", verify), None
    if option := Quantize.parse(quantize, calibration, max_error):
        examples = pytree.tree_leaves((inputs, kwargs))
        given = () if calibration is None else calls.read(calibration, examples)
        quantizer = Quantizer(option, given, _observed)
    whole = functools.partial(
        _compile_whole, verify=verify, sketches=_sketches, quantizer=quantizer
    )
    if isinstance(inputs, Generation):
        if kwargs is not None or dynamic_shapes is not None:
            raise InputError("a Generation takes the place of kwargs and dynamic_shapes")
        from cupola.build import generator  # It imports transformers.

        options = replace(options, shares_weights=True)
        part: Callable[..., CompiledModule] = functools.partial(whole, options=options)
        part = PartCompiler(model, quantizer, part) if quantizer else part
        plain = Options.parse(optimization_level=min(options.level, 2), target=target)
        plainly = functools.partial(whole, options=plain, verify=False, quantizer=None)
        made = generator.build(model, inputs, part, plainly, is_quantized=quantizer is not None)
        made.report = replace(made.report, build_seconds=time.perf_counter() - start)
        return cast(CompiledModule, made)
    try:
        compiled = whole(model, inputs, kwargs, dynamic_shapes, options)
    except CaptureError as refusal:
        if quantizer and quantizer.calls and isinstance(model, nn.Module) and options.fallback:
            observed = observe_model(model, quantizer.calls)
            whole = functools.partial(whole, quantizer=Quantizer(quantizer.option, (), observed))
        compiled = compile_pieces(refusal, whole, model, inputs, kwargs, dynamic_shapes, options)
    compiled.report = replace(compiled.report, build_seconds=time.perf_counter() - start)
    return compiled


def _compile_whole(
    model: Any,
    inputs: object,
    kwargs: object,
    dynamic_shapes: Any,
    options: Options,
    verify: bool,
    sketches: list[Sketch] | None,
    quantizer: Quantizer | None,
) -> CompiledModule:
    source, attempt = torchscript.as_module(model), Attempt(options)
    while True:
        with TURN, dataclasses_opened() as open_within, attempt:
            with attributes.watched(source) as read_attributes:
                model, program, arguments = _capture(
                    source, inputs, kwargs, dynamic_shapes, open_within, attempt
                )
                refuse_rounded_sizes(first := prepare(program, model, arguments, options))
                cases, gaps = cases_of(first, arguments)
            if sketches is not None:
                sketches[:] = [sketch_of(case)[0] for case in cases]
            build = Calibrated(quantizer, cases).build if quantizer else Prepared.build
            compiled = _build(cases, build, gaps, model, verify)
            compiled._take(read_attributes())
            return compiled


def sketch(
    model: nn.Module, inputs: object, kwargs: object, dynamic_shapes: Any, options: Options
) -> list[tuple[Sketch, dict[str, torch.Tensor]]]:
    """Each case that `compile` would build, with its live weights. Builds nothing."""
    source, attempt = torchscript.as_module(model), Attempt(options)
    while True:
        with TURN, dataclasses_opened() as open_within, attempt:
            twin, program, arguments = _capture(
                source, inputs, kwargs, dynamic_shapes, open_within, attempt
            )
            cases, _ = cases_of(prepare(program, twin, arguments, options), arguments)
            return list(map(sketch_of, cases))


def _build(
    cases: Sequence[Prepared],
    build: Callable[[Prepared], Built],
    gaps: Gaps,
    model: nn.Module | ExportedProgram,
    verify: bool,
) -> CompiledModule:
    """A case that cannot be built joins the gaps, unless it is that of the examples."""
    first, *others = cases
    built = build(first)
    for warning in (told := built.warnings):
        warnings.warn(warning, stacklevel=4)
    compiled, served = built.module, [first.sizes.domain]

    device = first.arguments.device
    if verify and compiled._executor.device != str(device):
        target, local = compiled.report.target.architecture, architecture_of(device)
        notice = f"Not verified: the engine is for {target}, and the model is on {local}."
        compiled.report.notices.append(notice)
        verify = False
    elif verify:
        compiled = check(built, model)

    if others:
        joint = Joint(compiled)
        del built, compiled
        for case in others:
            try:
                built = build(case)
                joint.add(check_other(built, model) if verify else built.module)
            except (InputError, UnsupportedError) as error:
                gaps.add(case.sizes.domain, error)
                continue
            served.append(case.sizes.domain)
            for warning in [] if told else (told := built.warnings):  # They would be much alike.
                warnings.warn(warning, stacklevel=4)
        compiled = joint.module(gaps.declared)
        compiled.report.cases.extend(gaps.words_for(served))
    if unserved := gaps.warning(served):
        warnings.warn(unserved, stacklevel=4)
        compiled.report.notices.append(unserved)
    return compiled


def dry_run(
    model: nn.Module | ExportedProgram,
    inputs: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    precision: str | torch.dtype | None = None,
    torch_executed_ops: Collection[object] = (),
    torch_executed_modules: Collection[str | type[nn.Module]] = (),
    dynamic_shapes: Any = None,
) -> tuple[int, list[Fallback]]:
    """How many engines `compile` would build, and what they could not run. Builds nothing."""
    options = Options.parse(
        precision,
        torch_executed_ops=torch_executed_ops,
        torch_executed_modules=torch_executed_modules,
    )
    try:
        return _cover_whole(model, inputs, kwargs, dynamic_shapes, options)
    except CaptureError as refusal:
        return cover_pieces(refusal, _cover_whole, model, inputs, kwargs, dynamic_shapes, options)


def _cover_whole(
    model: Any, inputs: object, kwargs: object, dynamic_shapes: Any, options: Options
) -> tuple[int, list[Fallback]]:
    source, attempt = torchscript.as_module(model), Attempt(options)
    while True:
        with TURN, dataclasses_opened() as open_within, attempt:
            model, program, arguments = _capture(
                source, inputs, kwargs, dynamic_shapes, open_within, attempt
            )
            refuse_rounded_sizes(first := prepare(program, model, arguments, options))
            usual, *others = (case.translate() for case in cases_of(first, arguments)[0])
            more = (x for each in others for x in each.fallbacks if x not in usual.fallbacks)
            return len(usual.engines), [*usual.fallbacks, *dict.fromkeys(more)]


def _capture(
    model: object,
    inputs: object,
    kwargs: object,
    dynamic_shapes: Any,
    open_within: Callable[[object], None],
    attempt: Attempt,
) -> tuple[nn.Module | ExportedProgram, ExportedProgram, Arguments]:
    """What was captured, which is the model or a twin of it, with its program and its call."""
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram has its shapes: pass dynamic_shapes to export")
        if inputs is None and kwargs is None:
            inputs, kwargs = model.example_inputs or (None, None)
        refuse_merged_inputs(model)
        state = list(model.state_dict.values())
    elif isinstance(model, nn.Module):
        for name, module in model.named_modules():
            if isinstance(module, CompiledModule):
                what = f"'{name}'" if name else "the model"
                raise InputError(f"{what} is already compiled: pass the module it was made from")
        state = [*model.parameters(), *model.buffers()]
    else:
        raise TypeError(
            "compile() takes an nn.Module, an ExportedProgram or TorchScript, not a "
            f"{type(model).__name__}"
        )
    if inputs is None and kwargs is None:
        raise InputError("compile() needs example inputs, as in cupola.compile(model, (x,))")
    open_within((inputs, kwargs))
    arguments = Arguments(
        () if inputs is None else inputs, kwargs, state, may_be_offloaded=not attempt.options.live
    )
    if offloaded.is_offloaded(state, arguments):
        arguments = offloaded.arguments_on_host(_callable(model), arguments)
    if attempt.wants_tuning():
        try_model(_callable(model), arguments)
    if isinstance(model, ExportedProgram):
        return model, model, arguments
    with model.register_forward_hook(lambda _, args, result: open_within(result)):
        try:
            return model, export(model, arguments, dynamic_shapes), arguments
        except BackwardPassError:
            twin = with_backward_passes(model, any(x.requires_grad for x in arguments.tensors))
        return twin, export(twin, arguments, dynamic_shapes), arguments


def _callable(model: nn.Module | ExportedProgram) -> nn.Module:
    return module_of(model) if isinstance(model, ExportedProgram) else model
