"""Runs export on a model: on stand-ins for its examples, and again on variations of those."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from cupola.base import layout
from cupola.base.layout import Layout
from cupola.base.random_state import never_rewound
from cupola.base.torch_private import assertions_kept, pytree, traced_values, unique_gives_indices
from cupola.capture import python_state, questions, refusals
from cupola.capture.assignments import assignments_as_writes
from cupola.capture.conversions import idle_conversions_skipped
from cupola.capture.differentiation import backward_passes_noticed
from cupola.capture.dynamic_ops import dynamic_ops_replaced
from cupola.capture.encoders import padding_dropped
from cupola.capture.isolation import export_settings, isolated, snapshot_of
from cupola.capture.leaks import leaks_closed
from cupola.capture.observations import Observations, observed
from cupola.capture.packed import sequences_left_padded
from cupola.capture.recurrent import recurrent_layers_traced_whole
from cupola.capture.references import references_followed
from cupola.capture.snapshot import Snapshot
from cupola.capture.spelling import sizes_kept_short
from cupola.capture.suppression import any_number_of_boxes
from cupola.capture.triton_calls import triton_calls_recorded
from cupola.errors import UnsupportedError

# Export takes a size of 0 or 1 for a constant. This one is clear of both even after `size - 1`.
TRACED_SIZE = 3


@dataclass(frozen=True)
class Call:
    """Arguments to trace with, whose values mean nothing.

    Attributes:
        shapes: Export's `dynamic_shapes`.
        tensors: Those among the arguments, in the order of the engine's inputs.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shapes: Any
    tensors: list[torch.Tensor]


@dataclass(frozen=True)
class Trace:
    """A program, and what was seen while it was traced.

    Attributes:
        inputs: The placeholder of each of the call's `tensors`.
        changes_state: Whether the call changed any Python state.
    """

    call: Call
    program: ExportedProgram
    inputs: list[fx.Node]
    observations: Observations
    changes_state: bool

    def varied(self, layouts: Mapping[int, Layout] = {}) -> Call:
        """The same call with other layouts for some inputs."""
        shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        tensors = {}
        for index, (old, node) in enumerate(zip(self.call.tensors, self.inputs, strict=True)):
            shape, sizes = old.shape, enumerate(node.meta["val"].shape)
            axes = {axis: Dim.AUTO for axis, size in sizes if isinstance(size, torch.SymInt)}
            wanted = layouts.get(index) or layout.of(old.shape, old.stride())
            tensors[id(old)] = old.new_empty_strided(shape, layout.strides_for(wanted, shape))
            if axes:
                shapes[tensors[id(old)]] = axes
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda old: tensors[id(old)], (self.call.args, self.call.kwargs)
        )
        return Call(args, kwargs, shapes if len(shapes) else None, list(tensors.values()))


def trace(model: nn.Module, call: Call) -> Trace:
    with _session(model), observed() as observations, _watched(model) as changes:
        program = _export(model, call)
    leaves = pytree.tree_leaves((call.args, call.kwargs))
    given = [id(each) for each in leaves if isinstance(each, torch.Tensor)]
    nodes = dict(zip(given, tensor_inputs(program), strict=True))
    inputs = [nodes[id(each)] for each in call.tensors]
    return Trace(call, program, inputs, observations, bool(changes))


def try_trace(model: nn.Module, call: Call) -> Trace | None:
    """None if the model fails on this variation, or export does."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return trace(model, call)
    return None


def check_python_state(model: nn.Module, first: Trace) -> None:
    """Takes a trace over at the model's door, and abandons it once the study is done."""

    class Done(BaseException):
        pass

    def take_over(_: nn.Module, args: Any, kwargs: Any) -> None:
        hook.remove()
        python_state.check(model, args, kwargs)
        raise Done

    with suppress(Done), _session(model):
        warnings.simplefilter("ignore")  # The first trace gave the model's own.
        with model.register_forward_pre_hook(take_over, prepend=True, with_kwargs=True) as hook:
            _export(model, first.call)


def tensor_inputs(program: ExportedProgram) -> list[fx.Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [
        node
        for node, spec in pairs
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]


def hints_of(inputs: Sequence[fx.Node]) -> dict[Any, int]:
    """The value that each symbol of these placeholders' shapes was traced at."""
    sizes = [x for node in inputs for x in node.meta["val"].shape if isinstance(x, torch.SymInt)]
    return {symbol: value for size in sizes for symbol, value in _hints(size).items()}


def traced_layout(tensor: torch.Tensor) -> Layout:
    def hint(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.expr.subs(_hints(size)))

    return layout.of(list(map(hint, tensor.shape)), list(map(hint, tensor.stride())))


def _hints(size: torch.SymInt) -> dict[Any, int]:
    known = traced_values(size.node.shape_env)
    return {symbol: int(known.get(symbol, TRACED_SIZE)) for symbol in size.node.expr.free_symbols}


@contextmanager
def tracing() -> Iterator[None]:
    """The settings for any trace, of a model or of a program."""
    with (
        export_settings(),
        recurrent_layers_traced_whole(),
        never_rewound(),
        assertions_kept(),
        any_number_of_boxes(),
        unique_gives_indices(),
        triton_calls_recorded(),
        refusals.unprinted(),
        warnings.catch_warnings(),
    ):
        # PyTorch trips over its own deprecation when it copies a program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        # `python_state` judges that.
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        yield


@contextmanager
def _session(model: nn.Module) -> Iterator[None]:
    with (
        padding_dropped(),
        tracing(),
        isolated(model),
        sequences_left_padded(model),
        idle_conversions_skipped(),
        backward_passes_noticed(),
        leaks_closed(),
        references_followed(model),
        assignments_as_writes(model),
    ):
        yield


def _export(model: nn.Module, call: Call) -> ExportedProgram:
    with ExitStack() as stack:
        if call.shapes is not None:
            stack.enter_context(questions.answered())
            stack.enter_context(sizes_kept_short())
            stack.enter_context(dynamic_ops_replaced())
        program = torch.export.export(
            model, call.args, call.kwargs, dynamic_shapes=call.shapes, strict=False
        )
    program.example_inputs = None  # They are stand-ins, as large as the inputs.
    return program


@contextmanager
def _watched(model: nn.Module) -> Iterator[list[Any]]:
    """Gives the changes that the model's call makes to Python state, and undoes them at its end."""
    changes: list[Any] = []
    calls: list[tuple[Snapshot, Snapshot] | None] = []  # A model may call itself.

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        if calls:
            calls.append(None)
        else:
            calls.append((snapshot_of(model), Snapshot(None, _by_name(model, args, kwargs))))

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        if snapshots := calls.pop():
            state, arguments = snapshots
            python_state.refuse_changed_arguments(arguments.changes(), result)
            _refuse_cache_objects(result)
            if found := state.changes():
                changes.extend(python_state.matter(found))
                result = pytree.tree_map(lambda leaf: leaf, result)  # It may be part of the state.
                state.restore()
        return result

    with (
        model.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        model.register_forward_hook(after),
    ):
        yield changes


def _by_name(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    return inspect.signature(model.forward).bind(*args, **kwargs).arguments


def _refuse_cache_objects(result: object) -> None:
    for leaf in pytree.tree_leaves(result):
        if any(cls.__name__.endswith("Cache") for cls in type(leaf).__mro__):
            raise UnsupportedError(
                f"the model returns a cache object, a {type(leaf).__name__}, which torch.export "
                "cannot capture: pass use_cache=False, or compile with a cupola.Generation"
            )
