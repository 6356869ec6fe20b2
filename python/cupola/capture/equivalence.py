"""Whether a second trace of a model computes what the first does.

Value numbering proves it where the two have the same form. Where they differ in form, as causal and
plain attention over one key do, both are run on several draws of random inputs and state.
"""

import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind

from cupola.base.float8 import comparable
from cupola.base.torch_private import OpOverload, pytree
from cupola.capture.aliasing import Aliasing
from cupola.capture.effects import draws, is_assertion, storage_of
from cupola.capture.numbering import Numbers, Values
from cupola.capture.tracing import Trace
from cupola.capture.triton_kernels import kernel_of

# The scale of the floats, whether they have both signs, and whether the integers are all zero.
_DRAWS = ((1, True, False), (30, True, False), (0.1, False, False), (1, False, True))


def _symbols_of(first: Trace, second: Trace, fixed: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each of the second's symbols, in terms of the first's."""
    return {
        new.node.expr: _expression(old).xreplace(fixed)
        for old, new in _size_pairs(first, second)
        if isinstance(new, torch.SymInt) and new.node.expr.is_Symbol
    }


def _size_pairs(first: Trace, second: Trace) -> Iterator[tuple[Any, Any]]:
    for old, new in zip(first.inputs, second.inputs, strict=True):
        for pair in zip(old.meta["val"].shape, new.meta["val"].shape, strict=True):
            if isinstance(pair[0], torch.SymInt):
                yield pair


def agree(
    first: Trace, second: Trace, examples: Sequence[torch.Tensor], *, may_run: bool = True
) -> bool:
    """At the sizes that the second has, some of which it may have fixed."""
    fixed = {
        old.node.expr: sympy.Integer(new)
        for old, new in _size_pairs(first, second)
        if isinstance(new, int) and old.node.expr.is_Symbol
    }
    if first.program.call_spec.out_spec != second.program.call_spec.out_spec:
        return False
    numbers = Numbers()
    one, checked = _outcome(first, numbers, fixed)
    other, wanted = _outcome(second, numbers, _symbols_of(first, second, fixed))
    if not wanted <= checked:
        return False
    if one == other:
        return True
    is_random = draws(first.program) or draws(second.program)
    return may_run and not is_random and _agree_on_data(first, second, examples)


def _expression(size: Any) -> Any:
    return size.node.expr


def _stored(trace: Trace) -> dict[fx.Node, tuple[InputKind, str, Any]]:
    program = trace.program
    tables = {**program.constants, **program.state_dict}
    nodes = program.graph.find_nodes(op="placeholder")
    return {
        node: (spec.kind, spec.target, tables[spec.target])
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
        if spec.target in tables and spec.kind != InputKind.USER_INPUT
    }


def _outcome(
    trace: Trace, numbers: Numbers, sizes: Mapping[Any, Any]
) -> tuple[Hashable, set[Hashable]]:
    """The numbers of the results and of all that the call may write to, and those of its checks."""
    graph = trace.program.graph
    names: dict[fx.Node, Hashable] = {node: index for index, node in enumerate(trace.inputs)}
    state = {}
    for node, (kind, name, tensor) in _stored(trace).items():
        if kind == InputKind.CONSTANT_TENSOR and isinstance(tensor, torch.Tensor):
            names[node] = numbers.digest(tensor)
        else:
            names[node], state[name] = name, node
    for node in graph.find_nodes(op="get_attr"):
        held = getattr(trace.program.graph_module, str(node.target))
        names[node] = held.code if isinstance(held, fx.GraphModule) else repr(held)
    values = Values(numbers, names, sizes)
    values.add(node for node in graph.nodes if node.op != "output")
    return values.of([graph.output_node().args, trace.inputs, state]), values.assertions


def _agree_on_data(first: Trace, second: Trace, examples: Sequence[torch.Tensor]) -> bool:
    nodes = [node for trace in (first, second) for node in trace.program.graph.nodes]
    dtypes = {getattr(node.meta.get("val"), "dtype", torch.float32) for node in nodes}
    epsilon = max(torch.finfo(x).eps for x in dtypes if x.is_floating_point and x.itemsize > 1)
    has_run = False
    for seed, draw in enumerate(_DRAWS):
        one, other = (_run(trace, second, examples, seed, draw) for trace in (first, second))
        if one is None or other is None:
            if one is not other:
                return False
        elif one.keys() != other.keys() or not all(
            _are_close(one[key], other[key], max(2 * epsilon, 1e-5)) for key in one
        ):
            return False
        else:
            has_run |= not any(torch.is_tensor(x) and x.isnan().any() for x in one.values())
    return has_run


def _run(
    trace: Trace, shaped: Trace, examples: Sequence[torch.Tensor], seed: int, draw: Any
) -> dict[Hashable, Any] | None:
    """The results, the inputs and the state after a call. None if these inputs make it fail."""

    def like(tensor: torch.Tensor, example: torch.Tensor, salt: Hashable) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {salt}".encode()))
        return _drawn(tensor, example, generator, *draw)

    seen: dict[Hashable, Any] = {}
    given: dict[fx.Node, Any] = {}
    written = Aliasing(trace.program.graph, trace.inputs).written
    try:
        for index, node in enumerate(trace.inputs):
            seen[index] = given[node] = like(shaped.call.tensors[index], examples[index], index)
        for node, (kind, name, tensor) in _stored(trace).items():
            if not node.users or kind == InputKind.CONSTANT_TENSOR:
                given[node] = tensor
            elif storage_of(node) in written:
                seen[name] = given[node] = like(tensor, tensor, name)
            elif kind == InputKind.BUFFER:  # A batch norm may write to it uncounted.
                given[node] = tensor.clone()
            else:  # Zeros could hide a difference until `refit`.
                given[node] = tensor if tensor.any() else like(tensor, tensor, name)
        placeholders = trace.program.graph.find_nodes(op="placeholder")
        arguments = [given.get(node, node.meta.get("val")) for node in placeholders]
        with torch.no_grad():
            results = _Careful(trace.program.graph_module).run(*arguments)
    except (RuntimeError, IndexError, ValueError, MemoryError):
        return None
    return seen | {("result", index): value for index, value in enumerate(results)}


def _drawn(
    like: torch.Tensor,
    example: torch.Tensor,
    generator: torch.Generator,
    scale: float,
    is_signed: bool,
    is_zero: bool,
) -> torch.Tensor:
    """Integers are no greater than the example's, which are likely to be valid."""
    options: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if like.is_floating_point() or like.is_complex():
        values = (torch.randn if is_signed else torch.rand)(like.shape, **options) * scale
    else:
        most = max(int(example.max()), 1) if example.numel() else 1
        values = torch.randint(1 if is_zero else most + 1, like.shape, **options)
    return values.to(like.device, like.dtype)


class _Careful(fx.Interpreter):
    """On a GPU a failed assertion or a bad index ruins the context, so neither gets there."""

    def run_node(self, n: fx.Node) -> Any:
        if is_assertion(n):
            return None
        if kernel_of(n):
            raise IndexError("with other strides, a Triton kernel might leave its tensors")
        if _may_index(n):
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, _on_cpu, self.fetch_args_kwargs_from_env(n)
            )
            n.target(*args, **kwargs)  # type: ignore[operator]
        return super().run_node(n)


def _may_index(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op.is_view:
        return False
    dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    has_integers = not dtypes.isdisjoint((torch.int32, torch.int64))
    is_conversion = "device" in node.kwargs or str(op).startswith("aten._assert")
    return has_integers and torch.Tag.pointwise not in op.tags and not is_conversion


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Only an integer's values can be out of range."""
    if tensor.is_floating_point():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return tensor.to("cpu", copy=True)


def _are_close(a: Any, b: Any, tolerance: float) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and bool(a == b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    a, b = comparable(a), comparable(b)
    peak = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0
    return torch.allclose(a, b, rtol=0, atol=tolerance * peak, equal_nan=True)
