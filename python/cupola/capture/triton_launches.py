"""Puts a launch into the trace that is under way, in terms of `triton_kernels`' operator."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cupola.base import torch_private
from cupola.capture.triton_kernels import (
    ALIGNMENT,
    DynamicSize,
    Kernel,
    Pointer,
    launch,
    map_leaves,
)
from cupola.errors import UnsupportedError


def record(
    function: Any,
    grid: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    architecture: str,
    op: str | None,
) -> None:
    """Does what `function[grid](*args, **kwargs)` would to the tensors of a trace."""
    if function.is_gluon():
        raise UnsupportedError("it is written in Gluon")
    names = function.signature.parameters
    bound = function.signature.bind(*args, **{x: kwargs[x] for x in kwargs if x in names})
    bound.apply_defaults()
    given = {
        each.name: map_leaves(_fixed, x) if each.is_constexpr else x
        for each, x in zip(function.params, bound.arguments.values(), strict=True)
    }
    call = _Call([*(grid(given) if callable(grid) else grid), 1, 1][:3])
    arguments = {name: map_leaves(call.stand_in, x) for name, x in given.items()}
    if any(map(torch_private.depends_on_data, call.numbers)):
        raise UnsupportedError("its grid or an argument depends on data")
    options = {name: _fixed(x) for name, x in kwargs.items() if name not in names}
    key, writes = Kernel(function, arguments, options, architecture, op).register()
    if writes:
        contents = [each.read() for each in call.memories]
        results = launch(contents, call.numbers, key, writes, _as_traced(call.numbers))
        for index, result in zip(writes, results, strict=True):
            call.memories[index].write(contents[index], result)


def keeps_its_numbers(node: fx.Node) -> bool:
    """A later trace reads strides again, and may find others than those of the memories."""
    numbers: Any = fx.node.map_arg(node.args[1], lambda x: x.meta["val"])
    return _as_traced(numbers) == node.args[4]


def traced_value(number: Any) -> Any:
    """What a size is in this trace. Asking so leaves it dynamic."""
    if not isinstance(number, torch.SymInt):
        return number
    if torch_private.depends_on_data(number):
        raise UnsupportedError("a size that it is given depends on data")
    return int(number.node.expr.subs(torch_private.traced_values(number.node.shape_env)))


def _as_traced(numbers: Sequence[Any]) -> str:
    return str(list(map(traced_value, numbers)))


def _fixed(value: Any) -> Any:
    """The trace then holds only for the sizes that give this value."""
    plain: dict[type, Callable[[Any], Any]]
    plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return plain.get(type(value), lambda x: x)(value)


def _is_aligned(number: Any) -> bool:
    return bool((number.node.expr if isinstance(number, torch.SymInt) else number) % ALIGNMENT == 0)


class _Memory:
    """All that a pointer into `root` may reach."""

    def __init__(self, root: Tensor) -> None:
        self.root = root
        self._strides = Tensor.stride(root)  # Unobserved, as the model has not asked.
        sizes, strides = (list(map(traced_value, x)) for x in (root.shape, self._strides))
        self._order = sorted(range(root.dim()), key=lambda axis: -strides[axis])
        self._is_dense, packed = True, 1
        for axis in reversed(self._order):
            self._is_dense &= sizes[axis] == 1 or strides[axis] == packed or 0 in sizes
            packed *= sizes[axis]
        held = traced_value(root.untyped_storage().size()) // root.element_size()
        self.is_whole_storage = traced_value(self._span()) == held or 0 in sizes

    def read(self) -> Tensor:
        if self._is_dense:
            return self.root.permute(self._order)
        contents = self.root.new_zeros([self._span()])
        contents.as_strided(self.root.shape, self._strides).copy_(self.root)
        return contents

    def write(self, contents: Tensor, new: Tensor) -> None:
        contents.copy_(new)
        if not self._is_dense:
            self.root.copy_(contents.as_strided(self.root.shape, self._strides))

    def _span(self) -> Any:
        return 1 + sum((n - 1) * x for n, x in zip(self.root.shape, self._strides, strict=True))


class _Call:
    """Gathers the operator's operands."""

    def __init__(self, grid: list[Any]) -> None:
        self.numbers = grid
        self.memories: list[_Memory] = []
        self._indices: dict[Hashable, int] = {}

    def stand_in(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._pointer(value)
        if isinstance(value, torch.SymInt) and value.node.expr.free_symbols:
            return DynamicSize(self._number(value), _is_aligned(value))
        return _fixed(value)

    def _number(self, value: Any) -> int:
        self.numbers.append(value)
        return len(self.numbers) - 1

    def _pointer(self, tensor: Tensor) -> Pointer:
        storage = torch_private.storage_key(tensor)
        if storage not in self._indices:
            self._indices[storage] = len(self.memories)
            self.memories.append(_memory_of(tensor))
        index = self._indices[storage]
        root = self.memories[index].root
        if root.dtype != tensor.dtype:
            raise UnsupportedError("it is given a tensor that was viewed as another dtype")
        offset = tensor.storage_offset() - root.storage_offset()
        if not (self.memories[index].is_whole_storage or _root_of(tensor) is root):
            raise UnsupportedError("it is given two stored tensors that share memory")
        is_aligned = _is_aligned(offset * tensor.element_size())
        return Pointer(index, self._number(offset), tensor.dtype, is_aligned)


def _root_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of. Export knows nothing of what lies around its own inputs."""
    base = torch_private.base_of(tensor)
    return tensor if base is None or _is_given(tensor) else base


def _is_given(tensor: Tensor) -> bool:
    """Whether it is an input or a stored tensor. A constant has no node until it is used."""
    node = torch_private.traced_node(tensor, torch_private.current_tracer())
    return node.op != "call_function" if node else type(tensor) in (Tensor, torch.nn.Parameter)


def _memory_of(tensor: Tensor) -> _Memory:
    memory = _Memory(_root_of(tensor))
    if not (memory.is_whole_storage or _is_given(memory.root)):
        raise UnsupportedError("it is given a slice that was detached from its tensor")
    return memory
