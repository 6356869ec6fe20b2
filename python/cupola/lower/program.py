"""Walks an exported program, lowering each node and checking it against what export found."""

import contextlib
import operator
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec, TensorArgument

from cupola import _core, formula, structure
from cupola.errors import Error, InputError, UnsupportedError
from cupola.lower.builder import Builder, Result
from cupola.lower.origin import module_path, source_line
from cupola.lower.registry import ANNOTATIONS, aten, find_lowering, live_nodes
from cupola.lower.tensor import Tensor
from cupola.options import TF32
from cupola.sizes import Sizes
from cupola.structure import Tree

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True)
class Lowered:
    """A graph, its weights on the CPU, how its outputs nest, and the dtypes that it uses."""

    graph: _core.Graph
    weights: dict[str, torch.Tensor]
    state_keys: list[str]
    result: Tree
    output_dtypes: list[torch.dtype]
    dtypes: set[torch.dtype]


def lower(program: ExportedProgram, sizes: Sizes, tf32: TF32) -> Lowered:
    """Raises one `UnsupportedError` that lists all that the engine cannot do."""
    return _Walk(program, sizes, tf32).run()


def traced_inputs(program: ExportedProgram) -> list[torch.Tensor]:
    """Export's fake tensor for each of the engine's inputs."""
    return [node.meta["val"] for node in _input_nodes(program)]


def _input_nodes(program: ExportedProgram) -> list[fx.Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    return [
        node
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]


class _Walk:
    def __init__(self, program: ExportedProgram, sizes: Sizes, tf32: TF32) -> None:
        self._program = program
        self._sizes = sizes
        self._builder = Builder(tf32)
        self._inputs = _input_nodes(program)
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._values: dict[fx.Node, Any] = {}  # Lacks those that not even a stand-in can express.
        self._outputs: dict[fx.Node, int] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._weight_nodes: dict[str, Tensor] = {}
        self._problems: dict[str, list[str]] = defaultdict(list)  # The places that have each.
        self._state_keys = {
            _identity(tensor): key for key, tensor in reversed(program.state_dict.items())
        }

    def run(self) -> Lowered:
        *body, output = live_nodes(self._program.graph)
        for node in dict.fromkeys([*self._inputs, *body]):
            self._visit(node)
        returned: Any = output.args[0]
        specs = self._program.graph_signature.output_specs
        leaves = [self._output(value, spec) for value, spec in zip(returned, specs, strict=True)]
        if self._problems:
            lines = [f"  {what}: {', '.join(places)}" for what, places in self._problems.items()]
            raise UnsupportedError("\n".join(["the engine cannot run these operations:", *lines]))

        outputs: list[Tensor] = [self._values[node] for node in self._outputs]
        self._builder.graph.outputs = [x.value for x in outputs]
        return Lowered(
            self._builder.graph,
            {
                name: x.detach().resolve_neg().cpu().contiguous()
                for name, x in self._weights.items()
            },
            [name for name in self._weights if name in self._program.state_dict],
            structure.from_spec(self._program.call_spec.out_spec, filter(None, leaves)),
            [x.dtype for x in outputs],
            self._builder.dtypes,
        )

    def _visit(self, node: fx.Node) -> None:
        self._builder.graph.set_origin(module_path(node), source_line(node))
        try:
            if all(operand in self._values for operand in node.all_input_nodes):
                self._values[node] = self._lower(node)
                return
            if isinstance(node.target, OpOverload) and not self._is_known(node):
                raise UnsupportedError
        except InputError as reason:
            raise InputError(f"{_op_name(node)} at {_place(node)} {reason}") from None
        except UnsupportedError as reason:
            name = _op_name(node)
            self._note(f"{name} ({reason})" if reason.args else name, node)
        # A stand-in lets the walk go on, to find every other problem too.
        with contextlib.suppress(UnsupportedError):
            self._values[node] = self._stand_in(node.meta.get("val"))

    @staticmethod
    def _is_known(node: fx.Node) -> bool:
        is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
        return is_size or node.target in ANNOTATIONS or find_lowering(node) is not None

    def _lower(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if node.op == "placeholder":
            return self._placeholder(node)
        if node.target is aten._assert_scalar.default:
            condition = fx.node.map_arg(node.args[0], self._values.__getitem__)
            self._sizes.require(condition)  # type: ignore[arg-type]
        if node.op == "get_attr" or node.target in ANNOTATIONS:
            return None
        if isinstance(traced, torch.SymBool):
            return formula.from_sympy(traced.node.expr)
        if isinstance(traced, torch.SymInt | int):
            return self._sizes.extent(traced)

        return self._call(
            node, *fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        )

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op, traced = node.target, node.meta.get("val")
        if op is operator.getitem:
            results, index = args
            if index >= len(results):
                raise UnsupportedError(f"its result {index}")
            return self._conform(results[index], node)
        lowering = find_lowering(node)
        if lowering is None or not isinstance(op, OpOverload):
            raise UnsupportedError
        args, kwargs = _with_defaults(op, args, kwargs)
        if isinstance(traced, tuple | list):
            return lowering(replace(self._result(traced[0]), count=len(traced)), *args, **kwargs)
        return self._conform(lowering(self._result(node.meta["val"]), *args, **kwargs), node)

    def _placeholder(self, node: fx.Node) -> Any:
        spec = self._specs[node.name]
        if node in self._inputs:
            out = self._result(node.meta["val"])
            return self._builder.add(
                "input", (), out.dtype, out.shape, index=self._inputs.index(node)
            )
        if spec.kind == InputKind.USER_INPUT:
            return node.meta["val"]
        if spec.kind not in _WEIGHTS or spec.target is None:
            raise UnsupportedError(f"a {spec.kind.name.lower()}")
        tensor: Any = self._program.state_dict.get(spec.target)
        if tensor is None:
            tensor = self._program.constants[spec.target]
        out = self._result(tensor)
        if tensor.is_meta or type(tensor.data) is not torch.Tensor:
            raise UnsupportedError("a meta tensor or a tensor subclass")
        name = self._state_keys.get(_identity(tensor), spec.target)  # The first, if it is tied.
        if name not in self._weights:
            self._weight_nodes[name] = self._builder.add(
                "weight", (), out.dtype, out.shape, name=name
            )
            self._weights[name] = tensor
        return self._weight_nodes[name]

    def _result(self, traced: torch.Tensor) -> Result:
        if traced.layout != torch.strided or traced.is_nested:
            raise UnsupportedError("a sparse or nested tensor")
        shape = [self._sizes.extent(size) for size in traced.shape]
        return Result(self._builder, traced.dtype, shape, traced.device)

    def _conform(self, x: Tensor, node: fx.Node) -> Tensor:
        """Checks a result's type, and spells its sizes as export does."""
        out = self._result(node.meta["val"])
        wrong = x.dtype != out.dtype or x.rank != len(out.shape)
        for ours, theirs in zip(x.shape, out.shape, strict=False):
            if formula.same(ours, theirs):
                continue
            sizes = self._sizes.counterexample(ours, theirs)
            if sizes is not None and sizes != self._sizes.usual:
                raise UnsupportedError("export's shape for it fails at the low end of the range")
            wrong |= sizes is not None
        if wrong:
            raise Error(
                f"internal error: {_op_name(node)} at {_place(node)} was lowered to {x.dtype} "
                f"{list(x.shape)}, where PyTorch gives {out.dtype} {out.shape}"
            )
        return x.reshape(out.shape)

    def _stand_in(self, traced: object) -> Any:
        if isinstance(traced, tuple | list):
            return [self._stand_in(each) for each in traced]
        if not isinstance(traced, torch.Tensor):
            raise UnsupportedError
        return self._result(traced).full(0)

    def _output(self, value: Any, spec: OutputSpec) -> Tree | None:
        """The result's leaf, or None for an output that is not part of the result."""
        if spec.kind != OutputKind.USER_OUTPUT:
            what = spec.kind.name.lower().removeprefix("user_").replace("_", " ")
            self._note(f"{what} of '{spec.target}'" if spec.target else what, value)
            return None
        if not isinstance(value, fx.Node):
            return structure.constant(value)
        if value not in self._values:
            return None
        traced = value.meta["val"]
        if isinstance(traced, torch.SymInt):
            return {"size": self._sizes.formula_of(traced)}
        if isinstance(traced, torch.SymBool):
            return {"size": self._values[value]}
        if not isinstance(traced, torch.Tensor):
            return structure.constant(traced)
        if self._inputs and traced.device != self._inputs[0].meta["val"].device:
            self._note(f"a result on {traced.device}, away from the inputs", value)
        return {"tensor": self._outputs.setdefault(value, len(self._outputs))}

    def _note(self, what: str, node: fx.Node) -> None:
        if _place(node) not in self._problems[what]:
            self._problems[what].append(_place(node))


def _with_defaults(op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Every argument of the schema: by position, unless it is keyword-only."""
    positional, keywords = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords


def _identity(tensor: torch.Tensor) -> object:
    """What tied weights have in common."""
    if tensor.layout != torch.strided or type(tensor.data) is not torch.Tensor:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _place(node: fx.Node) -> str:
    line, module = source_line(node), module_path(node)
    return f"{line} in '{module}'" if module else line or node.name


def _op_name(node: fx.Node) -> str:
    if node.op == "placeholder":
        return f"the tensor '{node.name}'"
    if node.target is operator.getitem:
        return _op_name(node.all_input_nodes[0])
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket)
    return getattr(node.target, "__name__", str(node.target))
