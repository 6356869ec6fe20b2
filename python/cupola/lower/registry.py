"""The table of lowerings, and which nodes of a graph they serve."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from cupola.base.torch_private import OpOverload, overload_name_of, schema_of
from cupola.capture.effects import live_nodes

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

Lowering = Callable[..., Any]
_F = TypeVar("_F", bound=Lowering)

_LOWERINGS: dict[OpOverload, Lowering] = {}
_COMPLEX_LOWERINGS: dict[OpOverload, Lowering] = {}
_NAMED_LOWERINGS: dict[str, Lowering] = {}

# These say something of sizes or types, which the lowering checks for itself.
ANNOTATIONS = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)

# With the pointwise ops, these always give a new tensor. A schema without alias marks is no proof
# of that: dropout, for one, returns its operand.
_ALLOCATING = {
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.linear, aten.matmul),
    *(aten.batch_norm, aten.group_norm, aten.layer_norm, aten.cat, aten.concat, aten.concatenate),
}


def lowers(*ops: OpOverload) -> Callable[[_F], _F]:
    """Registers a function as the lowering of some ATen overloads.

    It is given a `Result`, then every argument of the op's schema, with a `Tensor` for each tensor.
    It raises `UnsupportedError` for a form that it cannot express. For an op with several results
    it returns a sequence, which may stop short of those that are seldom used.
    """
    return _registers(_LOWERINGS, ops)


def lowers_complex(*ops: OpOverload) -> Callable[[_F], _F]:
    """The same, for calls that take or give a complex tensor, which is held as a `Complex`."""
    return _registers(_COMPLEX_LOWERINGS, ops)


def lowers_named(*names: str) -> Callable[[_F], _F]:
    """The same, for ops of a package that may not be installed."""
    return _registers(_NAMED_LOWERINGS, names)


def _registers(table: dict[Any, Lowering], ops: Sequence[object]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def lowered_ops() -> Mapping[OpOverload, Lowering]:
    """The ops to keep from being decomposed."""
    return _COMPLEX_LOWERINGS | _LOWERINGS


def is_complex(node: fx.Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)


def involves_complex(node: fx.Node) -> bool:
    return any(map(is_complex, [node, *node.all_input_nodes]))


def find_lowering(node: fx.Node) -> Lowering | None:
    op = node.target
    if not isinstance(op, OpOverload):
        return None
    if involves_complex(node):
        return _COMPLEX_LOWERINGS.get(op)
    if schema_of(op).is_mutable:
        pure = _pure_twin(op)
        # With mixed dtypes the twin would give the promoted one, and not its first operand's.
        dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
        if pure is None or len(dtypes) > 1 or not _overwrites_a_temporary(node):
            return None
        op = pure
    return _LOWERINGS.get(op) or _NAMED_LOWERINGS.get(str(op))


def is_direct(graph: fx.Graph) -> bool:
    """Whether a graph can be lowered as it is, with no decomposition."""
    return all(
        node.op in ("placeholder", "output")
        or node.target is operator.getitem
        or node.target in ANNOTATIONS
        or isinstance(node.meta.get("val"), torch.SymInt)
        or (find_lowering(node) and not _is_mistraced(node))
        for node in live_nodes(graph)
    )


def _is_mistraced(node: fx.Node) -> bool:
    """PyTorch 2.11 exports an LSTM's last states with an axis too many. A second trace mends it."""
    return node.target is aten.lstm.input and node.meta["val"][1].dim() != 3


def _pure_twin(op: OpOverload) -> OpOverload | None:
    """`relu` for `relu_`."""
    name = schema_of(op).name.removeprefix("aten::")
    if not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    return getattr(getattr(aten, name[:-1], None), overload_name_of(op), None)


def _overwrites_a_temporary(node: fx.Node) -> bool:
    """Whether an in-place op's operand is memory that nothing else can see."""
    operand = node.args[0]
    if not isinstance(operand, fx.Node) or len(operand.users) != 1:
        return False
    op = operand.target
    if not isinstance(op, OpOverload):
        return False
    if schema_of(op).is_mutable:
        return _overwrites_a_temporary(operand)
    aliases = any(result.alias_info for result in schema_of(op).returns)
    return not aliases and (torch.Tag.pointwise in op.tags or op.overloadpacket in _ALLOCATING)
