"""What a program takes for granted of a call, beyond its types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from cupola.base import formula
from cupola.base.formula import Formula
from cupola.base.torch_private import depends_on_data
from cupola.capture import order
from cupola.capture.aliasing import Aliasing
from cupola.capture.assumed import Assumed, assumed
from cupola.capture.declared import Declared
from cupola.capture.domain import Domain, Range, shapes_of, sources_in
from cupola.capture.inputs import Arguments, Example, resized
from cupola.capture.tracing import Trace, hints_of, tensor_inputs, traced_layout

_KEY = "cupola_premises"  # In the `meta` of a program that `capture.export` made.


@dataclass(frozen=True)
class Premises:
    """A call that breaks one is refused, or goes to another case.

    Attributes:
        ranges: Those of the program's symbols, before its guards narrow them.
        conditions: What the dynamic sizes must meet besides those guards.
        pinned: The inputs that must have the layout that they were traced with.
        ordered_dicts: The dicts that must keep their order, as `order.dicts` counts them.
        ordered_keywords: The keywords that must.
        declared: All the sizes that the model is wanted for. None if the user exported it.
        changes_state: Whether a call changes Python state, which no like call then depends on.
        other_paths: Sizes at which the model branches otherwise, but to the same results.
    """

    ranges: dict[str, Range]
    conditions: list[Formula]
    pinned: set[int]
    ordered_dicts: set[int] = field(default_factory=set)
    ordered_keywords: list[str] = field(default_factory=list)
    declared: Declared | None = None
    changes_state: bool = False
    other_paths: list[list[Formula]] = field(default_factory=list)

    def assumed(self, *programs: ExportedProgram) -> Assumed:
        """By a program and its decomposition, so far."""
        inputs = [node.meta["val"] for node in tensor_inputs(programs[0])]
        values = [node.meta.get("val") for each in programs for node in each.graph.nodes]
        return assumed(inputs, self.ranges, self.conditions, values)

    def domain(self, *programs: ExportedProgram) -> Domain:
        return self.assumed(*programs).domain(self.other_paths)

    def resized(
        self,
        examples: Sequence[Example],
        shapes: Sequence[Sequence[int]],
        inputs: Sequence[fx.Node],
    ) -> list[torch.Tensor]:
        """The examples in other shapes, with the layouts that the program's `inputs` must have."""
        layouts = {index: traced_layout(inputs[index].meta["val"]) for index in self.pinned}
        pairs = enumerate(zip(examples, shapes, strict=True))
        return [resized(x.tensor, shape, layouts.get(index)) for index, (x, shape) in pairs]

    def cover(self, other: "Premises") -> bool:
        """Whether they allow for all that the other's layouts, orders and Python state need."""
        return (
            other.pinned <= self.pinned
            and other.ordered_dicts <= self.ordered_dicts
            and set(other.ordered_keywords) <= set(self.ordered_keywords)
            and other.changes_state <= self.changes_state
        )


def establish(
    model: nn.Module, trace: Trace, arguments: Arguments, pinned: set[int], declared: Declared
) -> None:
    """Traces the model again wherever there is cause, and notes the outcome in the program."""
    aliasing = Aliasing(trace.program.graph, trace.inputs)
    uncopied = trace.observations.uncopied(aliasing.written)
    conditions = aliasing.conditions(hints_of(trace.inputs), uncopied)
    trace.program.graph_module.meta[_KEY] = Premises(
        declared.domain.ranges_for(shapes_of(node.meta["val"] for node in trace.inputs)),
        list(map(formula.from_sympy, conditions)),
        pinned,
        order.dicts(model, trace, arguments),
        order.keywords(model, trace, arguments),
        declared,
        trace.changes_state,
    )


def amend(program: ExportedProgram, **changes: Any) -> None:
    program.graph_module.meta[_KEY] = replace(program.graph_module.meta[_KEY], **changes)


def are_established(program: ExportedProgram) -> bool:
    return _KEY in program.graph_module.meta


def premises_of(program: ExportedProgram) -> Premises:
    """For a program that the user exported, all that its graph still shows."""
    if known := program.graph_module.meta.get(_KEY):
        return known  # type: ignore[no-any-return]
    inputs = tensor_inputs(program)
    aliasing = Aliasing(program.graph, inputs)
    conditions = [*map(formula.from_sympy, aliasing.conditions(hints_of(inputs)))]
    names = dict(sources_in(shapes_of(node.meta["val"] for node in inputs)))
    bounds = program.range_constraints.items()
    return Premises(
        {str(symbol): _range_of(each) for symbol, each in bounds if str(symbol) in names},
        [*conditions, *_unsqueezed(program.graph.nodes)],
        aliasing.pinned | aliasing.suspects,
    )


def _range_of(bounds: Any) -> Range:
    """An unstated lower bound arrives as 0, but export has not made the graph right for 0."""
    return max(int(bounds.lower), 1), int(bounds.upper) if bounds.upper.is_Integer else None


def _unsqueezed(nodes: Sequence[fx.Node]) -> Iterator[Formula]:
    """Export keeps a dynamic axis that `squeeze` would drop at a size of 1, with no guard."""
    for node in nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            shape, named = node.all_input_nodes[0].meta["val"].shape, node.args[1:]
            axes: Any = named[0] if named else range(len(shape))
            for size in (shape[x] for x in ([axes] if isinstance(axes, int) else axes) if shape):
                if isinstance(size, torch.SymInt) and not depends_on_data(size):
                    yield ["Unequality", formula.from_size(size), 1]
