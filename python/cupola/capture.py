"""Turns a model into an exported program made of ops that have lowerings."""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch._ops import OpOverload
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from cupola import lower, memory, whole_range
from cupola.assignments import assignments_as_writes
from cupola.errors import Error, InputError, UnsupportedError
from cupola.inputs import Arguments
from cupola.lower.origin import place, user_line
from cupola.lower.registry import is_random
from cupola.options import Options
from cupola.state import export_settings, trial_run

# Export takes a size of 0 or 1 for a constant. This one is clear of both even after `size - 1`.
_TRACED_SIZE = 3

# In training mode these update running statistics, though their schemas do not say so.
_NORMS = (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)


def export(model: nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    try:
        inspect.signature(model.forward).bind(*arguments.args, **arguments.kwargs)
    except TypeError as error:
        raise InputError(f"the inputs do not fit {type(model).__name__}.forward: {error}") from None

    args, kwargs, ranges = _stand_ins(arguments)
    if ranges and dynamic_shapes is not None:
        raise InputError("give ranges through Input or through dynamic_shapes, not through both")
    if dynamic_shapes is not None:
        _grow_unit_axes(model, args, kwargs, dynamic_shapes)

    def trace() -> ExportedProgram:
        with _tracing(), trial_run(model, arguments.device), assignments_as_writes(model):
            shapes = ranges or dynamic_shapes
            return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)

    try:
        program = whole_range.trace(model, trace)
    except Exception as error:  # Export lets the model's own exceptions through.
        raise _explain(error, model, arguments) from error
    program.example_inputs = None  # Frees the stand-ins, which are as large as the inputs.
    return program


def decompose(program: ExportedProgram, device: torch.device, options: Options) -> ExportedProgram:
    """Rewrites ops that have no lowering into ones that do, and mutation into plain values.

    That traces the model again, at twice the cost of export, so it is done only where needed.
    Under autocast it always is, as only this trace records the casts.
    """
    updating = [node for node in program.graph.nodes if _updates_statistics(node)]
    for node in updating:
        if node.target is torch.ops.aten.instance_norm.default:  # Decomposing loses the update.
            raise UnsupportedError(
                f"the instance norm at {place(node)} is in training mode: call model.eval() first"
            )
    if lower.is_direct(program.graph) and not (updating or torch.is_autocast_enabled(device.type)):
        return program
    table = lower.decomposition_table()
    kept = set().union(*options.torch_executed_ops.values())
    if any(map(is_random, program.graph.nodes)):  # A decomposition would draw other numbers.
        kept.update(filter(_only_draws, table))
    for op in kept:
        if op in table:
            del table[op]
    try:
        oblivious = whole_range.mode_of(program)
        with _tracing(), oblivious, torch.no_grad(), _idle_dropout_as_alias(program.graph):
            program = program.run_decompositions(table)
    except Exception as error:
        cause = _shared_buffers(program) or _brief(error)
        raise UnsupportedError(f"PyTorch cannot decompose the model: {cause}") from error
    return program


def _shared_buffers(program: ExportedProgram) -> str | None:
    """A likely reason for a failure, as PyTorch cannot follow a write to either of two such."""
    stored = {**program.constants, **program.state_dict}
    names = list({id(stored[x]): x for x in program.graph_signature.buffers}.values())
    pair = memory.find_overlap([stored[name] for name in names], range(len(names)))
    return pair and (
        f"its buffers '{names[pair[0]]}' and '{names[pair[1]]}' share memory. Keep one, and take "
        "views of it in forward"
    )


def _only_draws(op: OpOverload) -> bool:
    """Whether an op is random, and not a layer with dropout in it."""
    has_dropout = any(each.name.startswith(("dropout", "train")) for each in op._schema.arguments)
    return torch.Tag.nondeterministic_seeded in op.tags and not has_dropout


def _updates_statistics(node: fx.Node) -> bool:
    return node.target in _NORMS and node.args[3] is not None and bool(node.args[5])


@contextmanager
def _idle_dropout_as_alias(graph: fx.Graph) -> Iterator[None]:
    """PyTorch decomposes it to a copy where eager makes none, which would hide a later write."""
    nodes = graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default)
    idle = {node: node.args for node in nodes if not all(node.args[1:])}
    for node, args in idle.items():
        node.target, node.args = torch.ops.aten.alias.default, args[:1]
    try:
        yield
    finally:
        for node, args in idle.items():
            node.target, node.args = torch.ops.aten.dropout.default, args


@contextmanager
def _tracing() -> Iterator[None]:
    with export_settings(), lower.recurrent_layers_traced_whole(), warnings.catch_warnings():
        # PyTorch trips over its own deprecation when it copies a program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        # Its recurrent layers gather their weights anew when they see export's fakes.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S+_flat_weights")
        yield


def _stand_ins(arguments: Arguments) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Tensors to trace with, and the `dynamic_shapes` that the `Input` ranges amount to.

    Each is a new tensor: export takes one that is passed twice for a single argument.
    """
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]

    def stand_in(example: torch.Tensor) -> torch.Tensor:
        ranges = arguments.ranges_of(example)
        if not ranges:
            return torch.empty_like(example)
        shape, axes = list(example.shape), {}
        for axis, (low, high) in ranges.items():
            shape[axis] = max(shape[axis], min(high, _TRACED_SIZE))
            # Not a named Dim, which would forbid export to find two axes equal.
            axes[axis] = Dim.DYNAMIC(min=low, max=max(high, _TRACED_SIZE))
        tensor = example.new_empty(shape)
        shapes[tensor] = axes
        return tensor

    args, kwargs = pytree.tree_map_only(torch.Tensor, stand_in, (arguments.args, arguments.kwargs))
    return args, kwargs, shapes if len(shapes) else None


def _grow_unit_axes(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> None:
    """Resizes, in place, the stand-ins whose size is 1 on an axis that is to be dynamic."""

    def grow(value: Any, spec: Any) -> None:
        if not isinstance(spec, Mapping | tuple | list):
            return
        entries = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        if isinstance(value, torch.Tensor):
            shape = list(value.shape)
            for axis, dim in entries:
                dynamic = isinstance(dim, Dim) or dim == Dim.DYNAMIC
                if dynamic and axis in range(len(shape)) and shape[axis] == 1:
                    shape[axis] = min(dim.max or _TRACED_SIZE, _TRACED_SIZE)
            value.resize_(shape)
        elif isinstance(value, Mapping | tuple | list):
            children = value if isinstance(value, Mapping) else dict(enumerate(value))
            for key, child_spec in entries:
                grow(children.get(key), child_spec)

    bound = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    grow(bound if isinstance(dynamic_shapes, Mapping) else list(bound.values()), dynamic_shapes)


def _explain(error: Exception, model: nn.Module, arguments: Arguments) -> Exception:
    """Tells a mistake in the call from a model that export cannot follow."""
    if isinstance(error, Error):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    line = user_line([(frame.filename, frame.lineno or 0) for frame in frames[1:]])
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return UnsupportedError(
            f"the model branches on a tensor's value at {line}, which torch.export cannot "
            "capture: compute both sides and choose with torch.where"
        )
    try:
        with trial_run(model, arguments.device):
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, torch.clone, (arguments.args, arguments.kwargs)
            )
            torch.func.functional_call(model, buffers, args, kwargs)
    except Exception as eager_error:
        return InputError(f"the model itself fails on these inputs: {_brief(eager_error)}")
    if "Cache" in str(error) and "output" in str(error):
        return UnsupportedError(
            "the model returns a cache object, which torch.export cannot capture: pass "
            f"use_cache=False, or keep a static cache in buffers ({_brief(error)})"
        )
    if any(word in str(error) for word in ("dynamic_shapes", "Constraints violated", "Dim.")):
        return InputError(f"the dynamic shapes do not fit the model: {error}")
    return UnsupportedError(f"torch.export cannot capture the model: {_brief(error)}")


def _brief(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
