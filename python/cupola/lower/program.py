"""Walks part of a program, lowering each node and checking it against what export found."""

import contextlib
import operator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import fx

from cupola import _core
from cupola.base import formula, memory
from cupola.base.formula import Formula
from cupola.base.torch_private import OpOverload, schema_of
from cupola.capture.origin import module_path, op_name, place, source_line
from cupola.capture.sizes import RangeError, Sizes
from cupola.capture.traced import Traced
from cupola.capture.triton_calls import why_whole
from cupola.errors import Error, InputError, UnsupportedError
from cupola.lower.builder import Builder, Result
from cupola.lower.complex_numbers import Complex
from cupola.lower.constants import constant_value
from cupola.lower.counts import Counts
from cupola.lower.registry import aten, find_lowering, involves_complex, is_complex, lowered_ops
from cupola.lower.scalars import real
from cupola.lower.scheme import Marks, Scheme
from cupola.lower.tensor import Tensor
from cupola.options import TF32

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class Part:
    """What one engine computes.

    Its inputs are an empty tensor of shape `[0, symbol]` for each of `symbols`, then `inputs`.
    Its outputs are `outputs`, then one that overwrites each input in `writes`.
    """

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    writes: dict[fx.Node, fx.Node] = field(default_factory=dict)
    symbols: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Lowered:
    """A part as a graph, with the names of its weights and the dtypes that it computes in.

    If there are `obstacles`, which give the reason for each node that the engine cannot compute or
    hold, the graph is of no use. One that `counts` sizes may have `assertions` about them. It would
    read past its tensors at sizes that break its `conditions`.
    """

    graph: _core.Graph
    weights: list[str]
    dtypes: set[torch.dtype]
    obstacles: dict[fx.Node, str]
    counts: bool
    assertions: list[str]
    conditions: list[Formula]
    code: dict[str, bytes]


def lower(
    traced: Traced,
    part: Part,
    sizes: Sizes,
    tf32: TF32,
    narrows_products: bool,
    scheme: Scheme,
    may_count: bool = False,
) -> Lowered:
    """Unless it `may_count`, a size that depends on data is an obstacle."""
    return _Walk(traced, part, sizes, Builder(tf32, narrows_products, may_count), scheme).run()


class _Walk:
    def __init__(
        self, traced: Traced, part: Part, sizes: Sizes, builder: Builder, scheme: Scheme
    ) -> None:
        self._traced = traced
        self._part = part
        self._sizes = sizes
        self._counts = Counts(builder, sizes, part.nodes)
        self._builder = builder
        self._marks = Marks(scheme, self._stored)
        self._values: dict[fx.Node, Any] = {}  # Lacks those that not even a stand-in can express.
        self._weights: dict[str, Tensor] = {}
        self._obstacles: dict[fx.Node, str] = {}
        self._counting: list[fx.Node] = []  # For each of the builder's counts, the op that made it.

    def run(self) -> Lowered:
        builder, part = self._builder, self._part
        for index, symbol in enumerate(part.symbols):
            builder.add("input", (), torch.uint8, [0, self._sizes.evaluate(symbol)], index=index)
        for index, node in enumerate(part.inputs, len(part.symbols)):
            try:
                if isinstance(node.meta["val"], _NUMBERS):
                    raise UnsupportedError("a number that depends on data")
                out = self._result(node.meta["val"])
                self._values[node] = builder.add("input", (), out.dtype, out.shape, index=index)
            except UnsupportedError as reason:
                self._obstacles[node] = str(reason)
                builder.add("input", index=index)  # Holds its place.
        for node in part.nodes:
            self._visit(node)
            self._counting += [node] * (len(builder.counts) - len(self._counting))
        for node in filter(is_complex, [*part.outputs, *part.writes.values()]):
            self._values.pop(node, None)
            self._obstacles.setdefault(node, "a complex result")
        for node in part.outputs:
            if isinstance(node.meta["val"], _NUMBERS):
                self._values.pop(node, None)
                self._obstacles.setdefault(node, "a number that depends on data")

        outputs = []
        with contextlib.suppress(UnsupportedError):  # It is among the obstacles.
            outputs = [self._operand(node) for node in part.outputs]
            if builder.counts and not self._obstacles:
                outputs += self._counts.outputs(part.outputs)
            for written in part.writes.items():
                outputs.append(builder.add("overwrite", [self._operand(each) for each in written]))
        builder.graph.outputs = [x.value for x in outputs]
        graph = self._marks.applied(builder.graph)
        if builder.counts and not self._obstacles:
            graph = self._padded(graph)
        counts, assertions = bool(builder.counts), list(builder.assertions)
        return Lowered(
            graph,
            list(self._weights),
            builder.dtypes,
            self._obstacles,
            counts,
            assertions,
            builder.conditions,
            builder.code,
        )

    def _padded(self, graph: _core.Graph) -> _core.Graph:
        """If counts cannot be replaced by bounds, the first op that counts is an obstacle."""
        ranges = self._sizes.ranges.items()
        try:
            if self._part.writes and self._builder.assertions:
                raise UnsupportedError("an assertion on its size, which must hold before a write")
            return graph.padded(
                {
                    name: self._sizes.usual[name] if high is None else high
                    for name, (_, high) in ranges
                }
            )
        except UnsupportedError as reason:
            self._obstacles[self._counting[0]] = str(reason)
            return graph

    def _visit(self, node: fx.Node) -> None:
        self._builder.set_origin(module_path(node), source_line(node))
        known = len(conditions := self._builder.conditions)
        try:
            self._values[node] = self._lower(node)
            if not formula.all_hold(conditions[known:], self._sizes.usual):
                raise UnsupportedError("dynamic sizes that differ in the examples")
        except InputError as reason:
            raise InputError(f"{op_name(node)} at {place(node)} {reason}") from None
        except Error as reason:
            is_obstacle = isinstance(reason, UnsupportedError) and not isinstance(
                reason, RangeError
            )
            # Export takes a count for whatever size an op needs. PyTorch sees the real one.
            if not is_obstacle and not self._builder.counts:
                if isinstance(reason, RangeError):
                    raise UnsupportedError(f"{op_name(node)} at {place(node)}: {reason}") from None
                raise
            self._obstacles[node] = (
                str(reason) if is_obstacle else "this use of a size that depends on data"
            )
            # A stand-in lets the walk go on, to find every other obstacle too.
            with contextlib.suppress(UnsupportedError):
                self._values[node] = self._stand_in(node.meta.get("val"))

    def _lower(self, node: fx.Node) -> Any:
        op, traced = node.target, node.meta.get("val")
        if op is operator.getitem:
            results, index = self._operand(node.all_input_nodes[0]), cast(int, node.args[1])
            if index >= len(results):
                raise UnsupportedError(f"its result {index}")
            return self._conform(results[index], node)
        if isinstance(traced, _NUMBERS):
            if self._sizes.knows(traced) or not self._counts.knows(traced):
                raise UnsupportedError("a number that depends on data")
            return None if isinstance(traced, torch.SymBool) else self._number(traced)
        if op is aten._assert_scalar.default and self._builder.counts:
            return self._counts.check(node)
        lowering = find_lowering(node)
        if lowering is None or not isinstance(op, OpOverload):
            return self._conform(self._constant(node), node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._operand)
        args, kwargs = _with_defaults(op, self._marks.on(node, args), kwargs)
        first = (
            node.args[0].meta.get("val") if node.args and type(node.args[0]) is fx.Node else None
        )
        if isinstance(traced, tuple | list):
            out = self._expected(node, traced[0])
            out = replace(out, count=len(traced), traced=first, node=node)
            return lowering(out, *args, **kwargs)
        out = replace(self._expected(node, node.meta["val"]), traced=first)
        return self._conform(lowering(out, *args, **kwargs), node)

    def _operand(self, node: fx.Node) -> Any:
        if self._values.get(node) is not None:
            return self._values[node]
        if node in self._obstacles:
            raise UnsupportedError(self._why_not_held(node))
        if node in self._traced.weights:
            try:
                return self._weight(self._traced.weights[node])
            except UnsupportedError as reason:
                self._obstacles[node] = str(reason)
                raise
        return self._number(node.meta["val"])

    def _number(self, value: Any) -> Any:
        if isinstance(value, torch.SymBool):
            raise UnsupportedError("a comparison of dynamic sizes")
        if isinstance(value, torch.SymFloat):
            return real(self._counts.formula_of(value), self._builder, self._counts)
        return self._counts.extent(value) if isinstance(value, torch.SymInt) else value

    def _constant(self, node: fx.Node) -> Tensor | Complex:
        """An op with no lowering is still a weight, if it is the same in every call."""
        name = f"computed/{node.name}"
        if name not in self._traced.tensors:
            if (value := constant_value(node)) is None:
                raise UnsupportedError(_why_absent(node))
            return self._stored(name, value)
        return self._weight(name)

    def _stored(self, name: str, value: torch.Tensor) -> Tensor | Complex:
        self._traced.tensors[name] = value
        return self._weight(name)

    def _why_not_held(self, node: fx.Node) -> str:
        try:
            self._stand_in(node.meta.get("val"))
        except UnsupportedError as reason:
            return str(reason)
        return self._obstacles[node]

    def _weight(self, name: str) -> Tensor | Complex:
        tensor = self._traced.tensors[name]
        if name not in self._weights:
            out = self._result(memory.as_reals(tensor))
            self._weights[name] = self._builder.add("weight", (), out.dtype, out.shape, name=name)
        weight = self._weights[name]
        return Complex.of_pairs(weight) if tensor.is_complex() else weight

    def _result(self, traced: torch.Tensor) -> Result:
        if traced.layout != torch.strided or traced.is_nested:
            raise UnsupportedError("a sparse or nested tensor")
        shape = [self._counts.extent(size) for size in traced.shape]
        return Result(self._builder, traced.dtype, shape, traced.device)

    def _expected(self, node: fx.Node, traced: torch.Tensor) -> Result:
        """An op that counts finds its result's shape itself."""
        is_known = all(map(self._counts.knows, traced.shape))
        if self._builder.may_count and _may_count(node) and not is_known:
            return Result(self._builder, traced.dtype, (), traced.device)
        return self._result(traced)

    def _conform(self, x: Tensor | Complex, node: fx.Node) -> Tensor | Complex:
        """Checks a result's type, and spells its sizes as export does."""
        if self._builder.counts and isinstance(x, Tensor):
            x = self._counts.respell(x, node)
        out = self._result(node.meta["val"])
        wrong = x.dtype != out.dtype or x.rank != len(out.shape)
        for ours, theirs in zip(x.shape, out.shape, strict=False):
            if formula.same(ours, theirs):
                continue
            if self._builder.is_counted(ours, theirs):
                raise UnsupportedError("complex numbers whose count depends on data")
            sizes = self._sizes.counterexample(ours, theirs)
            if sizes is not None and sizes != self._sizes.usual:
                raise RangeError("export's shape for it fails at the low end of the range")
            wrong |= sizes is not None
        if wrong:
            raise Error(
                f"internal error: {op_name(node)} at {place(node)} was lowered to {x.dtype} "
                f"{list(x.shape)}, where PyTorch gives {out.dtype} {out.shape}"
            )
        return x.reshape(out.shape)

    def _stand_in(self, traced: object) -> Any:
        if isinstance(traced, tuple | list):
            return [None if each is None else self._stand_in(each) for each in traced]
        if not isinstance(traced, torch.Tensor):
            raise UnsupportedError("a number that depends on data")
        return self._result(traced).full(0)


def _may_count(node: fx.Node) -> bool:
    """Whether export may give the size of a node's result a symbol of its own."""
    op = cast(OpOverload, node.target)
    is_tagged = torch.Tag.dynamic_output_shape in op.tags
    return is_tagged or op is aten.slice.Tensor or op.namespace != "aten"


def _why_absent(node: fx.Node) -> str:
    op = node.target
    if not isinstance(op, OpOverload):
        if "auto_functionalized" not in str(op):
            return "control flow"
        op = cast(OpOverload, node.args[0])
    if op.namespace not in ("aten", "prims"):
        return why_whole(op) or "a custom op"
    if torch.Tag.nondeterministic_seeded in op.tags:
        hint = ": call model.eval() to turn dropout off" if "dropout" in str(op) else ""
        return f"a random op{hint}"
    if torch.Tag.dynamic_output_shape in op.tags:
        return "a size that depends on data"
    if op in lowered_ops() and involves_complex(node):
        return "the engine has no such op for complex numbers"
    return "the engine has no such op"


def _with_defaults(op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Every argument of the schema: by position, unless it is keyword-only."""
    positional, keywords = list(args), {}
    for argument in schema_of(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords
