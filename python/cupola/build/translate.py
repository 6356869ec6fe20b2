"""Decides what the engines compute and what is left to PyTorch, and lowers the former."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from cupola.base.text import printable
from cupola.base.torch_private import HigherOrderOperator, OpOverload
from cupola.build import partition
from cupola.build.routine import write as write_routine
from cupola.capture import triton_calls
from cupola.capture.effects import has_effect
from cupola.capture.origin import is_within, module_path, op_name, op_of, source_line
from cupola.capture.sizes import Sizes
from cupola.capture.traced import Traced
from cupola.capture.triton_kernels import kernel_of
from cupola.errors import UnsupportedError
from cupola.lower import Lowered, Part, lower
from cupola.lower.registry import ANNOTATIONS, aten, is_complex
from cupola.lower.scheme import Scheme
from cupola.options import TF32, Options
from cupola.report.data import Fallback
from cupola.runtime.interpreter import Routine

BY_OP, BY_MODULE = REQUESTED = "it is in torch_executed_ops", "it is in torch_executed_modules"

_MOST_PLACES = 3
_READ_SIZES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)


@dataclass(frozen=True)
class Translation:
    """A graph for each engine. There is no routine if one engine is the whole model.

    `stored` names the weights that the routine reads.
    """

    engines: list[tuple[Part, Lowered]]
    routine: Routine | None
    stored: list[str]
    fallbacks: list[Fallback]


def translate(
    traced: Traced,
    sizes: Sizes,
    device: torch.device,
    tf32: TF32,
    options: Options,
    left: Mapping[fx.Node, str],
    scheme: Scheme,
) -> Translation:
    """`left` has more nodes to leave to PyTorch, each with its reason.

    Without `options.fallback`, one `UnsupportedError` lists all that the engine cannot do.
    """
    nodes = _work(traced, sizes)
    whole = partition.whole(traced, nodes)
    narrows = options.precision in ("fp16", "bf16")
    lowered = lower(traced, whole, sizes, tf32, narrows, scheme, may_count=True)
    obstacles = lowered.obstacles | _requested(nodes, options)
    movable = (x for x in nodes if x not in lowered.obstacles and not kernel_of(x))
    obstacles |= {node: left[node] for node in movable if node in left}
    for node in whole.outputs:
        if (found := getattr(node.meta["val"], "device", device)) != device:
            obstacles.setdefault(node, f"a result on {found}, away from the inputs")
    if not (obstacles or traced.host_inputs()):  # A routine copies those to the GPU.
        sizes.require_if_breakable(lowered.conditions)
        return Translation([(whole, lowered)], None, [], [])

    counted = {}  # What is an obstacle as well, unless one engine has all of it.
    if lowered.counts:
        uncounted = lower(traced, whole, sizes, tf32, narrows, scheme).obstacles
        counted = {node: f"{why}, and crosses a division" for node, why in uncounted.items()}
        counted = {x: why for x, why in counted.items() if x not in lowered.obstacles}
    stages, reasons = _divide(traced, nodes, obstacles, sizes)
    if reasons and not options.fallback:
        found = listing(_fallbacks(reasons))
        raise UnsupportedError(f"the engine cannot run these operations:\n{found}")

    def lowered_parts(may_count: bool) -> list[tuple[Part, Lowered]]:
        parts = (stage.engine for stage in stages if stage.engine)
        return [(x, lower(traced, x, sizes, tf32, narrows, scheme, may_count)) for x in parts]

    engines = lowered_parts(bool(counted))
    in_pytorch = (node for stage in stages for node in stage.in_pytorch)
    if counted and (
        any(x.obstacles for _, x in engines) or not counted.keys().isdisjoint(in_pytorch)
    ):
        stages, reasons = _divide(traced, nodes, counted | obstacles, sizes)
        engines = lowered_parts(may_count=False)
    sizes.require_if_breakable(condition for _, x in engines for condition in x.conditions)
    routine, stored = write_routine(
        traced, stages, [x.assertions for _, x in engines], sizes, device
    )
    return Translation(engines, routine, stored, _fallbacks(reasons))


def _divide(
    traced: Traced, nodes: list[fx.Node], obstacles: Mapping[fx.Node, str], sizes: Sizes
) -> tuple[list[partition.Stage], dict[fx.Node, str]]:
    """The stages, and the reason for each node that they leave to PyTorch."""
    left = _with_complex_neighbours(_for_whole_ops(obstacles), nodes)
    stages = partition.split(traced, nodes, left, sizes)
    while crossing := _complex_between(stages):
        left |= dict.fromkeys(crossing, "a complex value that is needed outside its engine")
        left = _with_complex_neighbours(left, nodes)
        stages = partition.split(traced, nodes, left, sizes)
    for node in filter(kernel_of, left):  # No file could name its kernel.
        triton_calls.refuse(node, left[node])
    return stages, left


def _fallbacks(reasons: Mapping[fx.Node, str]) -> list[Fallback]:
    nodes = sorted(node for node in reasons if not _is_bookkeeping(node)) or sorted(reasons)
    return [Fallback(op_name(x), reasons[x], module_path(x), source_line(x)) for x in nodes]


def listing(fallbacks: Iterable[Fallback]) -> str:
    """A line for each op and reason, with how often it is met, and the first places."""
    places: dict[str, list[str]] = defaultdict(list)
    for each in fallbacks:
        places[printable(f"{each.op} ({each.reason})")].append(each.place)
    lines = []
    for what, every in places.items():
        where = list(dict.fromkeys(filter(None, every)))
        shown = ", ".join(where[:_MOST_PLACES]) + (" and elsewhere" if where[_MOST_PLACES:] else "")
        times = f", {len(every)} times" if every[1:] else ""
        lines.append(f"  {what}{times}: {shown}".rstrip(": "))
    return "\n".join(lines)


def _work(traced: Traced, sizes: Sizes) -> list[fx.Node]:
    """The nodes that something must compute: not sizes, nor what is asserted of them."""
    free = {
        node
        for node in traced.graph.nodes
        if node.op == "get_attr" or isinstance(node.meta.get("val"), int | float)
    }
    for node in traced.body:
        operands = node.all_input_nodes
        if sizes.knows(node.meta.get("val")):
            if _packet(node) in _READ_SIZES or free.issuperset(operands):
                free.add(node)
        elif node.target is aten._assert_scalar.default:
            if free.issuperset(operands):
                sizes.require(sizes.formula_of(operands[0].meta["val"]) if operands else True)
                free.add(node)
            elif _says_offset_is_not_negative(operands[0]):
                free.add(node)
        elif node.target in ANNOTATIONS:
            free.add(node)

    needed = {*traced.outputs(), *traced.writes.values()}
    for node in reversed(traced.body):
        if node not in free and (node in needed or has_effect(node)):
            needed.update([node, *node.all_input_nodes])
    return [node for node in traced.body if node in needed and node not in free]


def _says_offset_is_not_negative(condition: fx.Node) -> bool:
    """PyTorch 2.11 asserts that of a slice whose place in memory depends on data."""
    if condition.target is not operator.ge or condition.args[1] != 0:
        return False
    return _packet(condition.all_input_nodes[0]) is aten.sym_storage_offset


def _requested(nodes: Iterable[fx.Node], options: Options) -> dict[fx.Node, str]:
    found = {}
    for node in nodes:
        if options.leaves_to_pytorch(op_of(node)):
            found[node] = BY_OP
        elif any(is_within(node, each) for each in options.torch_executed_modules):
            found[node] = BY_MODULE
    return found


def _for_whole_ops(obstacles: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """An op with several results runs in one place with all that pick one of them."""
    whole = {}
    for node, reason in obstacles.items():
        op = node.all_input_nodes[0] if node.target is operator.getitem else node
        picks = [user for user in op.users if user.target is operator.getitem]
        whole.update(dict.fromkeys([op, *picks], obstacles.get(op, reason)))
    return whole


def _with_complex_neighbours(
    obstacles: Mapping[fx.Node, str], nodes: Iterable[fx.Node]
) -> dict[fx.Node, str]:
    """No complex value enters or leaves an engine, so the ops that such values join go together."""
    found, pending, work = dict(obstacles), list(obstacles), set(nodes)
    while pending:
        node = pending.pop()
        users = work.intersection(node.users) if is_complex(node) else ()
        for neighbour in (*filter(is_complex, node.all_input_nodes), *users):
            if neighbour not in found:
                found[neighbour] = "it shares a complex value with PyTorch"
                pending.append(neighbour)
    return found


def _complex_between(stages: Iterable[partition.Stage]) -> list[fx.Node]:
    parts = (stage.engine for stage in stages if stage.engine)
    return [node for part in parts for node in (*part.inputs, *part.outputs) if is_complex(node)]


def _is_bookkeeping(node: fx.Node) -> bool:
    """Whether a node only picks a result or works on sizes, which a report need not mention."""
    if node.target in ANNOTATIONS or _packet(node) in _READ_SIZES:
        return True
    return node.op != "placeholder" and not isinstance(
        node.target, OpOverload | HigherOrderOperator
    )


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)
