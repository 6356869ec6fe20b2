"""Finds the largest submodules that compile, from the model downwards."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import nn
from torch.export import Dim

from cupola.base import memory
from cupola.base.torch_private import forward_hooks_of, pytree
from cupola.build.translate import BY_MODULE
from cupola.capture.inputs import Arguments
from cupola.capture.origin import user_line
from cupola.capture.refusals import CaptureError
from cupola.capture.torchscript import is_script
from cupola.capture.tracing import TRACED_SIZE
from cupola.errors import InputError, UnsupportedError
from cupola.options import Options, Submodules, class_name
from cupola.piecewise.piece import autocast_to
from cupola.piecewise.reports import joined
from cupola.piecewise.usage import Axes, Form, Survey, survey, tensors_in
from cupola.report.data import Fallback

T = TypeVar("T")
# What is done with a whole model, given it, its inputs, kwargs and dynamic shapes, and the options.
Take: TypeAlias = Callable[[nn.Module, Any, Any, Any, Options], T]


@dataclass
class Division(Generic[T]):
    """How a model is divided.

    Attributes:
        pieces: What became of each form of call of the submodules that were taken, by name.
        in_python: The modules with weights, in them or below, whose `forward` is kept.
        has_state: Whether the model writes to a tensor of its own.
    """

    pieces: dict[str, list[tuple[Form, T]]] = field(default_factory=dict)
    in_python: list[Fallback] = field(default_factory=list)
    has_state: bool = False


def divide(
    model: nn.Module,
    arguments: Arguments,
    all_vary: bool,
    options: Options,
    refusal: CaptureError,
    take: Take[T],
    twin: Callable[[], nn.Module],
) -> Division[T]:
    """`refusal` is the whole model's, which stands if no submodule is taken.

    The submodules are taken from `twin`, which is called only once the model is known to copy.
    With `all_vary`, any size may vary. Otherwise only the ranges of `arguments` and data make one.
    """
    division = Division[T]()
    modules = dict(model.named_modules())

    def keep(path: str, reason: object) -> None:
        division.in_python.append(_in_python(path, modules[path], str(reason)))

    def below(parent: str, seen: Survey | None = None) -> Iterator[str]:
        """The submodules to try next. It looks through those that `seen` shows are not called."""
        for path in children_with_weights(modules, parent):
            if any(x.has(path, class_name(type(modules[path]))) for x in requested):
                keep(path, BY_MODULE)
            elif is_script(modules[path]):
                keep(path, "it is TorchScript")
            elif seen is None or path in seen.called:
                yield path
            else:
                yield from uncalled(path, seen)

    def uncalled(path: str, seen: Survey) -> Iterator[str]:
        if any(each.startswith(f"{path}.") for each in seen.called):
            yield from below(path, seen)
        else:
            keep(path, "the examples do not call it")

    keep("", refusal)
    requested = options.torch_executed_modules
    paths = list(below(""))
    while paths:
        try:
            seen = survey(model, paths, arguments)
        except UnsupportedError as reason:
            raise CaptureError(f"{refusal}\nNor can its Python be kept: {reason}.") from None
        division.has_state, paths = seen.has_state, []
        for path, usage in seen.usages.items():
            if path not in seen.called:
                paths += uncalled(path, seen)
                continue
            try:
                if usage.obstacle:
                    raise UnsupportedError(usage.obstacle)
                module = twin().get_submodule(path)
                own = _options_for(path, module, options)
                division.pieces[path] = [
                    (form, _taken(module, form, arguments.device, all_vary, own, take))
                    for form in usage.forms.values()
                ]
            except (InputError, UnsupportedError) as reason:
                keep(path, reason)
                paths += below(path, seen)
    if not division.pieces:
        raise refusal from None
    return division


def children_with_weights(modules: dict[str, nn.Module], parent: str) -> Iterator[str]:
    """`modules` has each module once, under its first name."""
    for name, child in modules[parent].named_children():
        path = joined(parent, name)
        if path in modules and (any(map(torch.is_tensor, [*child.parameters(), *child.buffers()]))):
            yield path


def _in_python(path: str, module: nn.Module, reason: str) -> Fallback:
    code = None if is_script(module) else getattr(inspect.unwrap(module.forward), "__code__", None)
    line = user_line([(code.co_filename, code.co_firstlineno)] if code else [])
    return Fallback(f"{type(module).__name__}.forward", reason.partition("\n")[0], path, line)


def _options_for(path: str, module: nn.Module, options: Options) -> Options:
    """With `torch_executed_modules` as names within a submodule, and its weights live."""
    names = [
        name
        for name, inner in module.named_modules(remove_duplicate=False)
        for each in options.torch_executed_modules
        if each.has(joined(path, name), class_name(type(inner)))
    ]
    live = frozenset(map(memory.identity, [*module.parameters(), *module.buffers()]))
    chosen = tuple(map(Submodules, names))
    return replace(options, torch_executed_modules=chosen, live=live, is_piece=True)


def _taken(
    module: nn.Module,
    form: Form,
    device: torch.device,
    all_vary: bool,
    options: Options,
    take: Take[T],
) -> T:
    """A count that depends on data is often at its limit in every probe, and is the first axis."""
    module = _forward_alone(module)
    likely = form.counts | {
        (index, axis)
        for index, tensor in enumerate(tensors_in(form.example))
        for axis, size in enumerate(tensor.shape)
        if all_vary and (axis == 0 or size > 1)
    }

    def take_with(axes: Axes) -> T:
        # The submodules' warnings are in their reports, from which one is made for all.
        with autocast_to(device, form.autocast), warnings.catch_warnings(action="ignore"):
            return take(module, *_example(module, form, axes), options)

    if likely - form.varying:
        try:
            return take_with(likely | form.varying)
        except (InputError, UnsupportedError):
            pass  # It was only a guess.
    return take_with(form.varying)


def _example(module: nn.Module, form: Form, axes: Axes) -> tuple[Any, Any, Any]:
    """Inputs, kwargs and dynamic shapes. Export would take a size of 0 or 1 for a constant."""
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    positions = {id(tensor): index for index, tensor in enumerate(tensors_in(form.example))}

    def dynamic(tensor: torch.Tensor) -> torch.Tensor:
        index = positions[id(tensor)]
        own = [axis for axis in range(tensor.dim()) if (index, axis) in axes]
        shape = [TRACED_SIZE if i in own and n < 2 else n for i, n in enumerate(tensor.shape)]
        tensor = memory.resized(tensor, shape) if tensor.numel() else _made_up(tensor, shape)
        if own:
            shapes[tensor] = {
                axis: Dim.AUTO(min=1) if axis == 0 or (index, axis) in form.units else Dim.AUTO
                for axis in own
            }
        return tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, dynamic, form.example)
    return args, kwargs, shapes.dynamic_shapes(module, args, kwargs) if axes else None


def _made_up(like: torch.Tensor, shape: list[int]) -> torch.Tensor:
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(like)  # As integers they are 0, which is an index into every table.


def _forward_alone(module: nn.Module) -> nn.Module:
    """Without its own hooks and `__call__`, which stay in Python around the engine."""
    hooks = forward_hooks_of(module)
    if not any(hooks) and type(module).__call__ is nn.Module.__call__:
        return module
    plain = nn.Module()
    kept = {key: x for key, x in vars(module).items() if all(x is not table for table in hooks)}
    vars(plain).update(kept, forward=module.forward)
    return plain
