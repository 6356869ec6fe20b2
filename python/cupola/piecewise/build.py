"""From a model that export refuses to a module that keeps its Python around engines."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cupola.base import memory
from cupola.base.formula import is_integral
from cupola.base.timing import measure_together
from cupola.base.torch_private import pytree
from cupola.build.build import Prepared
from cupola.build.translate import REQUESTED, listing
from cupola.capture.export import TURN
from cupola.capture.inputs import Arguments
from cupola.capture.isolation import trial_run
from cupola.capture.refusals import CaptureError
from cupola.capture.torchscript import is_mirror
from cupola.module import CompiledModule
from cupola.options import Options, architecture_of, class_name
from cupola.piecewise import reports
from cupola.piecewise.copies import copy_of
from cupola.piecewise.divide import Division, T, Take, children_with_weights, divide
from cupola.piecewise.module import PiecewiseModule
from cupola.piecewise.piece import Piece, Variant, autocast_of
from cupola.report.data import Comparison, Fallback

_SHOWN = 8


def compile_pieces(
    refusal: CaptureError,
    take: Take[CompiledModule],
    model: Any,
    inputs: object,
    kwargs: object,
    dynamic_shapes: object,
    options: Options,
) -> PiecewiseModule:
    """`take` compiles a whole model. It has raised `refusal` for the other arguments."""
    copied = functools.cache(lambda: copy_of(model))
    division, arguments = _divided(
        refusal, take, model, copied, inputs, kwargs, dynamic_shapes, options
    )
    twin, device = copied(), arguments.device
    pieces = [
        Piece(
            path,
            twin.get_submodule(path),
            [Variant(compiled, form.autocast, form.orders) for form, compiled in forms],
            device,
        )
        for path, forms in division.pieces.items()
    ]
    parts = [(piece.path, x.compiled.report) for piece in pieces for x in piece.variants]
    held = sum(x.numel() * x.element_size() for x in (*twin.parameters(), *twin.buffers()))
    report = reports.merged(parts, division.in_python, held)
    module = PiecewiseModule(twin, pieces, device, autocast_of(device), division.has_state, report)

    warnings.warn(
        "The model cannot be captured as a whole, so its Python is kept around engines for "
        f"{_some(list(division.pieces))}, and the result cannot be saved. Pass fallback=False to "
        "make that an error. These run in PyTorch:\n"
        + listing(each for each in report.fallbacks if each.reason not in REQUESTED),
        stacklevel=3,
    )
    for chosen in options.torch_executed_modules:
        if not any(chosen.has(path, class_name(type(x))) for path, x in model.named_modules()):
            warnings.warn(
                f"torch_executed_modules has {chosen}, which the model does not call", stacklevel=3
            )
    errors = [each.comparison.error for _, each in parts if each.comparison]
    if errors and division.has_state:
        report.notices.append("Not timed as a whole: the model writes to its own tensors.")
    elif errors:
        _time(module, model, arguments, max(errors))
    return module


def cover_pieces(
    refusal: CaptureError,
    take: Take[tuple[int, list[Fallback]]],
    model: Any,
    inputs: object,
    kwargs: object,
    dynamic_shapes: object,
    options: Options,
) -> tuple[int, list[Fallback]]:
    """The same for a dry run, which gives a count of engines and what they could not run."""
    division, _ = _divided(
        refusal, take, model, lambda: model, inputs, kwargs, dynamic_shapes, options
    )
    parts = [(path, *found) for path, forms in division.pieces.items() for _, found in forms]
    inside = (x for path, _, fallbacks in parts for x in reports.fallbacks_in(path, fallbacks))
    return sum(engines for _, engines, _ in parts), [*division.in_python, *inside]


def refuse_rounded_sizes(first: Prepared) -> None:
    """Raises `CaptureError` for a range that submodules would serve, and cases would not.

    A model that scales its input by a float, as a detector does, takes a case for each size that
    comes of it. Its submodules are given just those sizes.
    """
    model, declared, options = first.model, first.premises.declared, first.options
    if not (model is not None and declared and declared.is_owed and options.fallback):
        return
    if any(map(is_mirror, model.modules())) or not _may_divide(model, first.arguments, options):
        return
    for condition in first.sizes.domain.conditions:
        match condition:
            case ["Equality", int(), size] | ["Equality", size, int()] if not is_integral(size):
                raise CaptureError(
                    "the model rounds a dynamic size from a float, and torch.export fixes the "
                    "result\nResize the inputs outside the model."
                )


def _divided(
    refusal: CaptureError,
    take: Take[T],
    model: object,
    twin: Callable[[], nn.Module],
    inputs: object,
    kwargs: object,
    dynamic_shapes: object,
    options: Options,
) -> tuple[Division[T], Arguments]:
    if not isinstance(model, nn.Module):
        raise refusal from None
    state = [*model.parameters(), *model.buffers()]
    arguments = Arguments(() if inputs is None else inputs, kwargs, state)
    if not _may_divide(model, arguments, options):
        raise refusal from None
    if not options.fallback:
        raise CaptureError(
            f"{refusal}\nWith fallback=True, its Python is kept and its submodules are compiled."
        ) from None
    with TURN:
        division = divide(
            model, arguments, dynamic_shapes is not None, options, refusal, take, twin
        )
    return division, arguments


def _may_divide(model: nn.Module, arguments: Arguments, options: Options) -> bool:
    """Engines for another target are only for saving."""
    is_local = options.target in (None, architecture_of(arguments.device))
    has_parts = any(children_with_weights(dict(model.named_modules()), ""))
    return is_local and has_parts and (options.is_piece or not options.live)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def _time(module: PiecewiseModule, model: nn.Module, arguments: Arguments, error: float) -> None:
    """Each engine was verified alone: past a threshold, rounding can change a whole result."""
    call = (arguments.args, arguments.kwargs)
    args, kwargs = pytree.tree_map_only(torch.Tensor, memory.strided_copy, call)
    sides = [lambda: model(*args, **kwargs), lambda: module(*args, **kwargs)]
    with TURN, trial_run(model, arguments.device), trial_run(module._model, arguments.device):
        eager, ours = measure_together(sides, [()], arguments.device, 0.025, 3)
    comparison = Comparison(ours.time_us, eager.time_us, error)
    module.report = replace(module._profile(*call, ours), comparison=comparison)
