"""Finds where it matters whether `reshape`, `contiguous` and their kin give a view or a copy.

Strides decide that, and a trace holds one outcome. It matters if, after such an op, one side of it
is written and the other is then read. An input or a buffer is always read in the end.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from cupola.base.torch_private import HigherOrderOperator, OpOverload
from cupola.capture.effects import DROPOUTS, storage_of, written_by

aten: Any = torch.ops.aten

_RESHAPES = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
_READ_STRIDES = (
    *(aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.as_strided_),
    *(aten.resize, aten.resize_, aten.resize_as, aten.resize_as_),
)
_READ_NO_VALUES = (aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata)
# The layout of these results owes nothing to that of the operands.
_OWN_LAYOUT = (
    *(aten.contiguous, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding),
    *(aten.layer_norm, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
)


@dataclass(eq=False)
class _Memory:
    """What a tensor and its certain views share. It may or may not be its `parent`."""

    parent: "_Memory | None" = None
    writes: list[int] = field(default_factory=list)
    last_read: float = -1

    def lineage(self) -> Iterator["_Memory"]:
        yield self
        if self.parent:
            yield from self.parent.lineage()


@dataclass(frozen=True)
class _Tensor:
    """`shapers` are the inputs whose strides may show in its own."""

    memory: _Memory
    shapers: frozenset[int]


@dataclass(frozen=True)
class Request:
    """For a tensor's elements in some shape, and perhaps in some memory format."""

    operand: torch.Tensor
    shape: Sequence[Any]
    memory_format: torch.memory_format | None


class Aliasing:
    """Of a graph that still has its writes in place.

    Attributes:
        pinned: The inputs whose layout decides what a write reaches, or what an op reads.
        suspects: Those for which that may be so. An op that hands back its very operand leaves no
            way to tell which of the two a later node meant.
        written: The storages that some node writes to.
    """

    def __init__(self, graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
        self.pinned: set[int] = set()
        self.suspects: set[int] = set()
        self.written: set[Hashable] = set()
        self._time = 0
        self._tensors: dict[fx.Node, Any] = {}
        self._undecided: list[tuple[fx.Node, int]] = []
        self._decisive: list[fx.Node] = []
        positions = {node: frozenset([index]) for index, node in enumerate(inputs)}
        for node in graph.find_nodes(op="placeholder"):
            memory = _Memory(last_read=math.inf)
            self._tensors[node] = _Tensor(memory, positions.get(node, frozenset()))
        self._walk(graph)
        self._time += 1
        self._read(graph.output_node().all_input_nodes)
        self._judge()

    def shapers_of(self, storages: set[Hashable]) -> set[int]:
        found = (x for node, x in self._tensors.items() if storage_of(node) in storages)
        return set().union(*(each.shapers for each in found))

    def conditions(self, hints: dict[Any, int], unrecorded: Iterable[Request] = ()) -> list[Any]:
        """What the dynamic sizes must meet for each copy or view that matters to stay one."""
        recorded = (
            Request(node.all_input_nodes[0].meta["val"], node.meta["val"].shape, _format(node))
            for node in self._decisive
        )
        copies = (_is_copy(each, hints) for each in (*recorded, *unrecorded))
        return [x if x.subs(hints) else sympy.Not(x) for x in copies if x.free_symbols]

    def _walk(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op != "call_function":
                continue
            self._time += 1
            if isinstance(node.target, HigherOrderOperator) and "wrap" in node.target.__name__:
                self._tensors[node] = self._walk_block(node)
            elif node.target is operator.getitem:
                whole = self._tensors[node.all_input_nodes[0]]
                self._tensors[node] = whole[node.args[1]] if isinstance(whole, list) else whole
            else:
                self._tensors[node] = self._visit(node)

    def _walk_block(self, node: fx.Node) -> list[_Tensor]:
        """A block under `no_grad` or `autocast` is a graph of its own."""
        body = next(each for each in node.all_input_nodes if each.op == "get_attr")
        graph = operator.attrgetter(str(body.target))(node.graph.owning_module).graph
        operands = map(self._tensor, node.args[node.args.index(body) + 1 :])
        self._tensors.update(zip(graph.find_nodes(op="placeholder"), operands, strict=False))
        self._walk(graph)
        results = graph.output_node().args[0]
        return list(map(self._tensor, results if isinstance(results, tuple | list) else [results]))

    def _tensor(self, value: Any) -> _Tensor:
        found = self._tensors.get(value) if isinstance(value, fx.Node) else None
        return found if isinstance(found, _Tensor) else _Tensor(_Memory(), frozenset())

    def _visit(self, node: fx.Node) -> _Tensor:
        op = getattr(node.target, "overloadpacket", None)
        first = self._tensor(node.args[0] if node.args else None)
        if op in _READ_STRIDES:
            self.pinned |= first.shapers
        if op in _READ_NO_VALUES:
            return _Tensor(_Memory(), frozenset())
        if _is_undecided(node):
            self._read(node.all_input_nodes[:1])
            self._undecided.append((node, self._time))
            return _Tensor(_Memory(first.memory), first.shapers if op in _RESHAPES else frozenset())
        written = written_by(node)
        if not written and _is_view(node):
            return first
        self._read(node.all_input_nodes)
        for target in written:
            self._tensor(target).memory.writes.append(self._time)
            self.written.add(storage_of(target))
        if len(written) == 1:
            return self._tensor(written[0])
        operands = () if op in _OWN_LAYOUT else map(self._tensor, node.all_input_nodes)
        return _Tensor(_Memory(), frozenset().union(*(each.shapers for each in operands)))

    def _read(self, nodes: Iterable[fx.Node]) -> None:
        for memory in (self._tensor(node).memory for node in nodes):
            memory.last_read = max(memory.last_read, self._time)

    def _judge(self) -> None:
        families = defaultdict(set)
        for node, _ in self._undecided:
            lineage = list(self._tensors[node].memory.lineage())
            families[lineage[-1]].update(lineage)
        for node, time in self._undecided:
            result, operand = self._tensors[node].memory, self._tensor(node.args[0])
            family = families[list(result.lineage())[-1]]
            below = {each for each in family if result in each.lineage()}
            if _reaches(below, family - below, time) or _reaches(family - below, below, time):
                self.pinned |= operand.shapers
                self._decisive.append(node)
            elif _may_be_its_operand(node) and any(t > time for x in below for t in x.writes):
                self.suspects |= operand.shapers


def _reaches(written: set[_Memory], read: set[_Memory], since: int) -> bool:
    first = min((t for each in written for t in each.writes if t > since), default=math.inf)
    return any(each.last_read > first for each in read)


def _format(node: fx.Node) -> Any:
    """The memory format that an op asks for, if any."""
    given = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, torch.memory_format)]
    if getattr(node.target, "overloadpacket", None) is aten.contiguous:
        return next(iter(given), torch.contiguous_format)
    return next((each for each in given if each != torch.preserve_format), None)


def _is_undecided(node: fx.Node) -> bool:
    op = getattr(node.target, "overloadpacket", None)
    return op in _RESHAPES or (
        op in (aten.contiguous, aten.to) and _is_view(node) and _format(node)
    )


def _is_view(node: fx.Node) -> bool:
    """A program that was read from a file has only its ops' schemas to go by."""
    if not node.args or not isinstance(operand := node.args[0], fx.Node):
        return False
    op, values = node.target, (node.meta.get("val"), operand.meta.get("val"))
    if getattr(op, "overloadpacket", None) in (aten.to, aten.type_as):
        return len({(x.dtype, x.device) for x in values if x is not None}) == 1
    is_declared = isinstance(op, OpOverload) and op.is_view
    return is_declared or op in DROPOUTS or storage_of(node) == storage_of(operand)


def _may_be_its_operand(node: fx.Node) -> bool:
    result, operand = node.meta["val"], node.all_input_nodes[0].meta["val"]
    return _format(node) is not None and str(result.stride()) == str(operand.stride())


def _is_copy(request: Request, hints: dict[Any, int]) -> Any:
    """The condition under which eager copies: two axes that must merge are not packed together."""
    sizes, strides, shape = (
        [getattr(getattr(x, "node", None), "expr", x) for x in numbers]
        for numbers in (request.operand.shape, request.operand.stride(), request.shape)
    )
    cuts = [math.prod(shape[:end]) for end in range(1, len(shape))]
    if request.memory_format:
        order = list(range(len(sizes)))
        if request.memory_format != torch.contiguous_format:
            order = [0, *order[2:], 1]
        # One more axis, innermost and packed, makes the last one's stride count.
        sizes, strides, cuts = (
            [*(sizes[x] for x in order), 0],
            [*(strides[x] for x in order), 1],
            [],
        )

    def differ(a: Any, b: Any) -> Any:
        """A stride that has a symbol of its own is an input's, whose layout is checked."""
        test = sympy.Ne(a, b)
        return test if test.free_symbols <= hints.keys() else True

    def are_apart(outer: int, inner: int) -> Any:
        packed = strides[inner] * math.prod(size or 1 for size in sizes[outer + 1 : inner + 1])
        ends = (math.prod(sizes[:end]) for end in range(outer + 1, inner + 1))
        is_uncut = [differ(end, cut) for end in ends for cut in cuts]
        are_long = [differ(sizes[axis], 1) for axis in (outer, inner)]
        return sympy.And(differ(strides[outer], packed), *are_long, *is_uncut)

    return sympy.Or(*(are_apart(a, b) for b in range(len(sizes)) for a in range(b)))
