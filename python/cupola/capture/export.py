"""Turns a model into an exported program."""

import inspect
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from cupola.base import layout, locks, memory, torch_private
from cupola.base.torch_private import forward_hooks_of, pytree
from cupola.capture import premises, refusals, strides, tracing
from cupola.capture.declared import Declared
from cupola.capture.grid import Point
from cupola.capture.inputs import Arguments
from cupola.capture.isolation import MOST_COPIED, trial_run
from cupola.capture.python_state import is_users_hook
from cupola.capture.refusals import brief
from cupola.capture.snapshot import is_library
from cupola.capture.torchscript import origins
from cupola.capture.tracing import Call, Trace
from cupola.errors import Error, InputError, UnsupportedError

# Export, PyTorch's switches and its random state belong to the process, so builds take turns.
TURN = locks.lock()


def export(model: nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    """One trace, unless something in it gives cause for more."""
    try:
        inspect.signature(model.forward).bind(*arguments.args, **arguments.kwargs)
    except TypeError as error:
        raise InputError(f"the inputs do not fit {type(model).__name__}.forward: {error}") from None
    model = _called_with_hooks(model)
    declared = Declared.of(model, arguments, dynamic_shapes)
    with TURN:
        return _studied(model, _first_trace(model, arguments, declared), arguments, declared)


def export_at(
    model: nn.Module, arguments: Arguments, declared: Declared, point: Point
) -> ExportedProgram:
    """The same at other sizes. Errors come through as they are."""
    model = _called_with_hooks(model)
    with TURN:
        trace = tracing.trace(model, declared.call_at(arguments, point))
        return _studied(model, trace, arguments, declared)


def export_unchecked(model: nn.Module, arguments: Arguments) -> ExportedProgram:
    """One trace at the examples' sizes, to be looked at and not compiled."""
    call = arguments.with_tensors([torch.empty_like(each) for each in arguments.tensors])
    return tracing.trace(_called_with_hooks(model), Call(call.args, call.kwargs, None, [])).program


def try_model(model: nn.Module, arguments: Arguments) -> None:
    """Runs it on the examples, and leaves both as they were."""
    try:
        with trial_run(model, arguments.device):
            is_small = sum(x.numel() * x.element_size() for x in model.parameters()) <= MOST_COPIED
            stored = {
                name: x.clone() if is_small else x.detach() for name, x in model.named_parameters()
            }
            stored |= {name: buffer.clone() for name, buffer in model.named_buffers()}
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, memory.strided_copy, (arguments.args, arguments.kwargs)
            )
            torch.func.functional_call(model, stored, args, kwargs)
    except Exception as error:
        raise InputError(f"the model itself fails on these inputs: {brief(error)}") from None


def refuse_merged_inputs(program: ExportedProgram) -> None:
    """Export takes a tensor that is passed for several arguments for the last of them."""
    if premises.are_established(program):
        return
    examples = pytree.tree_leaves(program.example_inputs)
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    unread = {node.name for node in program.graph.find_nodes(op="placeholder") if not node.users}
    pairs = list(zip(names, examples, strict=False))
    read = {id(example) for name, example in pairs if name not in unread}
    merged = [name for name, x in pairs if name in unread and torch.is_tensor(x) and id(x) in read]
    if merged:
        raise UnsupportedError(
            "the program was exported with one tensor for several arguments, so it would ignore "
            f"{', '.join(merged)}: export it again with a clone for each, or compile the model"
        )


def _first_trace(model: nn.Module, arguments: Arguments, declared: Declared) -> Trace:
    """The model may take another branch than a named `Dim` allows, or fail off the usual sizes."""
    call = declared.call_at(arguments, declared.first, keeps_names=True)
    if not declared.named and declared.first == declared.usual:
        return _trace(model, call, arguments)
    try:
        return tracing.trace(model, call)
    except Error:
        raise
    except Exception as error:
        if torch_private.is_constraint_violation(error):
            point = declared.first
        elif declared.first != declared.usual and not _is_branch_on_data(error):
            point = declared.usual
        else:
            raise _explain(error, model, call, arguments) from None
    return _trace(model, declared.call_at(arguments, point), arguments)


def _studied(
    model: nn.Module, trace: Trace, arguments: Arguments, declared: Declared
) -> ExportedProgram:
    pinned = strides.pinned(model, trace, arguments)
    if _take_strides(trace.call, arguments, pinned):
        trace = _trace(model, trace.call, arguments)
    if trace.changes_state:
        tracing.check_python_state(model, trace)
    premises.establish(model, trace, arguments, pinned, declared)
    origins.restore(trace.program.graph)
    return trace.program


def _is_branch_on_data(error: Exception) -> bool:
    return isinstance(error, torch_private.data_dependent_error())


def _trace(model: nn.Module, call: Call, arguments: Arguments) -> Trace:
    try:
        return tracing.trace(model, call)
    except Error:
        raise
    except Exception as error:  # Export lets the model's own exceptions through.
        raise _explain(error, model, call, arguments) from None


def _called_with_hooks(model: nn.Module) -> nn.Module:
    """Export interprets a GraphModule, and skips its hooks. One that runs Python is wrapped."""
    if not isinstance(model, fx.GraphModule):
        return model
    tables = (table for each in model.modules() for table in forward_hooks_of(each))
    is_hooked = any(is_users_hook(hook) for table in tables for hook in table.values())
    parts: list[Any] = [
        type(each) for each in model.modules() if not isinstance(each, fx.GraphModule)
    ]
    parts += [node.target for node in model.graph.nodes if inspect.isfunction(node.target)]
    if not is_hooked and all(is_library(each.__module__) for each in parts):
        return model
    plain = nn.Module()
    vars(plain).update(vars(model), forward=model.forward)
    return plain


def _take_strides(call: Call, arguments: Arguments, inputs: set[int]) -> bool:
    """Gives some stand-ins their examples' strides. Returns whether that changed any."""
    has_changed = False
    for index in inputs:
        tensor, example = call.tensors[index], arguments.tensors[index]
        if not layout.fits(
            layout.of(tensor.shape, tensor.stride()), example.shape, example.stride()
        ):
            wanted = layout.strides_for(layout.of(example.shape, example.stride()), tensor.shape)
            is_alike = tensor.shape == example.shape
            tensor.data = tensor.new_empty_strided(
                tensor.shape, example.stride() if is_alike else wanted
            )
            has_changed = True
    return has_changed


def _explain(error: Exception, model: nn.Module, call: Call, arguments: Arguments) -> Exception:
    """Tells a mistake in the call from a model that export cannot follow."""
    if isinstance(error, torch_private.data_dependent_error()):
        return refusals.of(error)
    try:
        try_model(model, arguments)
    except InputError as eager_error:
        return eager_error
    if call.shapes is not None and tracing.try_trace(model, _fixed(call)):
        return InputError(f"the dynamic shapes do not fit the model: {error}")
    return refusals.of(error)


def _fixed(call: Call) -> Call:
    """With no dynamic size. A failed export leaves its marks on the tensors, so these are new."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.empty_like, (call.args, call.kwargs))
    return Call(args, kwargs, None, [])
