"""Finds the inputs whose layout changes what a model does. A call must give those as traced."""

from collections.abc import Iterator

from torch import nn

from cupola.base import layout
from cupola.base.layout import Layout
from cupola.capture import equivalence
from cupola.capture.aliasing import Aliasing
from cupola.capture.effects import storage_key
from cupola.capture.inputs import Arguments
from cupola.capture.tracing import Trace, try_trace


def pinned(model: nn.Module, first: Trace, arguments: Arguments) -> set[int]:
    """Where the first trace leaves doubt, one on other layouts shows each copy for what it is."""
    aliasing, seen = Aliasing(first.program.graph, first.inputs), first.observations
    found = set(aliasing.pinned)
    asked = aliasing.shapers_of(set(seen.stride_tests))
    uncopied = aliasing.shapers_of(
        {storage_key(x.operand) for x in seen.uncopied(aliasing.written)}
    )
    doubtful = (aliasing.suspects | uncopied | asked) - found
    doubtful = {index for index in doubtful if first.call.tensors[index].numel() > 1}
    for layouts in _other_layouts(first, doubtful):
        second = try_trace(model, first.varied(layouts=layouts))
        if second is None:
            return found | doubtful
        found |= Aliasing(second.program.graph, second.inputs).pinned
        if asked - found and not equivalence.agree(first, second, arguments.tensors):
            found |= asked
    return found


def _other_layouts(first: Trace, inputs: set[int]) -> Iterator[dict[int, Layout]]:
    """One that is contiguous in no memory format, and row-major if the first was not."""
    tensors = {index: first.call.tensors[index] for index in inputs}
    plain = {index: layout.row_major(x.shape) for index, x in tensors.items()}
    if plain:
        yield {index: [[axis, "gap"] for axis, _ in x[::-1]] for index, x in plain.items()}
    if not all(x.is_contiguous() for x in tensors.values()):
        yield plain
