"""Rewrites an exported program as plain values, in ops that have lowerings where it can."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from cupola import lower
from cupola.base import memory
from cupola.base.torch_private import (
    OpOverload,
    linalg_checks_kept,
    schema_of,
    triton_ops,
    version_of,
    without_effect_tokens,
)
from cupola.capture import guards, questions, triton_calls
from cupola.capture.effects import DROPOUTS, is_random
from cupola.capture.origin import place
from cupola.capture.refusals import CaptureError, brief
from cupola.capture.tracing import tensor_inputs, tracing
from cupola.errors import UnsupportedError
from cupola.lower import flex
from cupola.options import Options

# In training mode these update running statistics, though their schemas do not say so.
_NORMS = (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default)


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
        answered = _questions_answered(program, table)
        idle_dropout = _idle_dropout_as_alias(program.graph)
        with tracing(), answered, torch.no_grad(), idle_dropout, linalg_checks_kept():
            with _written_buffers_untied(program), flex.spelled_out(program.graph_module):
                program = program.run_decompositions(table)
            if program.graph_signature.input_tokens:  # A routine keeps effects in order anyway.
                program = without_effect_tokens(program)
    except (triton_calls.RetraceError, CaptureError):
        raise
    except Exception as error:
        cause = _shared_buffers(program) or brief(error)
        raise CaptureError(f"PyTorch cannot decompose the model: {cause}") from None
    triton_calls.check_decomposed(program.graph_module)
    _name_integer_products(program.graph_module)
    return program


def _name_integer_products(module: fx.GraphModule) -> None:
    """On a GPU, torchao spells `_int_mm` as a higher-order op, which PyTorch leaves as it is."""
    for node in module.graph.nodes:
        is_widened = str(node.target) == "out_dtype"
        if is_widened and node.args[:2] == (torch.ops.aten.mm.default, torch.int32):
            factors = node.args[2:]
            if all(factor.meta["val"].dtype == torch.int8 for factor in factors):
                node.target, node.args = torch.ops.aten._int_mm.default, factors
                module.recompile()


def _questions_answered(
    program: ExportedProgram, table: Container[OpOverload]
) -> AbstractContextManager[None]:
    opened = {op for op, _, _ in triton_ops()}

    def is_rewritten(node: fx.Node) -> bool:
        if isinstance(node.target, OpOverload):
            return node.target in table or node.target in opened
        return node.op == "call_function"

    environment = guards.environment_of([node.meta["val"] for node in tensor_inputs(program)])
    return questions.answered_again(environment, is_rewritten) if environment else nullcontext()


@contextmanager
def _written_buffers_untied(program: ExportedProgram) -> Iterator[None]:
    """PyTorch cannot follow a write to a buffer with two names, though the graph uses only one."""
    tables: list[dict[str, Any]] = [program.state_dict, program.constants]
    stored = tables[0] | tables[1]
    names = program.graph_signature.inputs_to_buffers
    nodes = {names[node.name]: node for node in program.graph.nodes if node.name in names}
    written = {id(stored[name]) for name, node in nodes.items() if version_of(node.meta["val"])}
    idle = [name for name, node in nodes.items() if id(stored[name]) in written and not node.users]
    places = [(table, name) for table in tables for name in idle if name in table]
    for table, name in places:
        table[name] = torch.empty_like(stored[name])
    try:
        yield
    finally:
        for table, name in places:
            table[name] = stored[name]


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
    has_dropout = any(
        each.name.startswith(("dropout", "train")) for each in schema_of(op).arguments
    )
    return torch.Tag.nondeterministic_seeded in op.tags and not has_dropout


def _updates_statistics(node: fx.Node) -> bool:
    return node.target in _NORMS and node.args[3] is not None and bool(node.args[5])


@contextmanager
def _idle_dropout_as_alias(graph: fx.Graph) -> Iterator[None]:
    """PyTorch decomposes it to a copy where eager makes none, which would hide a later write."""
    nodes = [node for node in graph.nodes if node.target in DROPOUTS]
    idle = {node: (node.target, node.args) for node in nodes if not all(node.args[1:])}
    for node, (_, args) in idle.items():
        node.target, node.args = torch.ops.aten.alias.default, args[:1]
    try:
        yield
    finally:
        for node, call in idle.items():
            node.target, node.args = call
