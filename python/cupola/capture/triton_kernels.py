"""A launch of a user's Triton kernel as the pure operator `cupola::triton`.

The operator takes *memories*: the storages that the kernel's pointers lie in, each as a row-major
tensor. It gives the new contents of those that the kernel writes. Its `numbers` are the grid, the
pointers' offsets and the dynamic sizes, and its `key` finds all the rest in `KERNELS`.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from cupola.capture.refusals import brief
from cupola.errors import UnsupportedError

ALIGNMENT = 16  # The one factor of addresses and integers that Triton compiles for.
_SCALARS = ("i", "u", "fp", "bf")  # How their types' names begin.
_BLANK = ("aten.empty", "aten.new_empty")  # Likewise, of the ops that only allocate.


@dataclass(frozen=True)
class Pointer:
    """`numbers[offset]` elements into a memory."""

    memory: int
    offset: int
    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        """With this and a `dtype`, Triton takes it for a tensor."""
        return 0 if self.is_aligned else self.dtype.itemsize


@dataclass(frozen=True)
class DynamicSize:
    """`numbers[index]`."""

    index: int
    is_aligned: bool


@dataclass(frozen=True)
class Binary:
    """Triton's compiled kernel, and each argument that it is passed with its type."""

    compiled: Any
    arguments: list[tuple[Any, str]]


@dataclass(frozen=True)
class Kernel:
    """A call of a `triton.jit` function, with a `Pointer` or a `DynamicSize` for what varies.

    Attributes:
        op: The `triton_op` that makes the call, if any does.
    """

    function: Any
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]
    architecture: str
    op: str | None

    @property
    def name(self) -> str:
        return str(self.function.__name__)

    def compile(self, is_wide: Callable[[DynamicSize], bool] = lambda _: False) -> Binary:
        """Triton caches the work. A dynamic size has 32 bits unless it `is_wide`."""
        from cupola.base import triton_private

        def typical(x: Any) -> Any:
            is_size = isinstance(x, DynamicSize)
            return (is_wide(x) << 32) + ALIGNMENT + (not x.is_aligned) if is_size else x

        given = {name: map_leaves(typical, x) for name, x in self.arguments.items()}
        try:
            compiled, types = triton_private.compile_kernel(
                self.function, given, self.options, self.architecture
            )
        except Exception as error:
            cause = getattr(error, "error_message", None) or brief(error)
            raise UnsupportedError(
                f"Triton cannot compile it for {self.architecture}: {cause}"
            ) from None
        pairs = (triton_private.leaves(self.arguments[name], x) for name, x in types.items())
        binary = Binary(compiled, [pair for each in pairs for pair in each])
        for reason in _obstacles(binary):
            raise UnsupportedError(reason)
        return binary

    def register(self) -> tuple[str, list[int]]:
        """Its key, which equal calls share, and the memories that it writes."""
        from cupola.base import triton_private

        binary = self.compile()
        if (positions := triton_private.written_arguments(binary.compiled)) is None:
            raise UnsupportedError("it makes a pointer from an integer")
        stored_to = (binary.arguments[position][0] for position in positions)
        writes = sorted({x.memory for x in stored_to if isinstance(x, Pointer)})
        text = repr((binary.compiled.hash, binary.arguments, self.op))
        key = f"{self.name} {hashlib.sha256(text.encode()).hexdigest()}"
        KERNELS[key] = self
        return key, writes


KERNELS: dict[str, Kernel] = {}


def _obstacles(binary: Binary) -> Iterator[str]:
    if binary.compiled.metadata.launch_cooperative_grid:
        yield "it asks for a cooperative launch"
    if binary.compiled.metadata.profile_scratch_size:
        yield "it is instrumented for a profiler"
    for value, kind in binary.arguments:
        if isinstance(value, DynamicSize):
            if kind not in ("i32", "i64"):
                yield f"it takes a dynamic size as {kind}"
        elif not (isinstance(value, Pointer) or kind.startswith(_SCALARS)):
            yield f"it takes a {type(value).__name__}"


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    """An argument may be a tuple, named or not, of others."""
    if not isinstance(argument, tuple):
        return function(argument)
    items = [map_leaves(function, each) for each in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)


@torch.library.custom_op("cupola::triton", mutates_args=())
def launch(
    memories: Sequence[torch.Tensor],
    numbers: Sequence[int],
    key: str,
    writes: Sequence[int],
    traced_numbers: str,
) -> list[torch.Tensor]:
    """Only `verify` runs this. `traced_numbers` has the `numbers` of the first trace."""
    kernel = KERNELS[key]
    flat = [
        (x.clone() if i in writes else x).flatten().contiguous() for i, x in enumerate(memories)
    ]

    def real(x: Any) -> Any:
        if isinstance(x, Pointer):
            return flat[x.memory][numbers[x.offset] :]
        return numbers[x.index] if isinstance(x, DynamicSize) else x

    arguments = {name: map_leaves(real, x) for name, x in kernel.arguments.items()}
    kernel.function[tuple(numbers[:3])](**arguments, **kernel.options)
    return [flat[index].view(memories[index].shape) for index in writes]


@launch.register_fake
def _new_contents(
    memories: Sequence[torch.Tensor], numbers: object, key: str, writes: Sequence[int], _: str
) -> list[torch.Tensor]:
    return [memories[index].new_empty(memories[index].shape) for index in writes]


def kernel_of(node: fx.Node) -> Kernel | None:
    """That of a launch, or of one of its results."""
    for each in (node, *(x for x in node.args[:1] if isinstance(x, fx.Node))):
        if each.target is torch.ops.cupola.triton.default:
            return KERNELS[str(each.args[2])]
    return None


def is_blank(memory: fx.Node) -> bool:
    """Whether nothing has written it yet."""
    while getattr(memory.target, "is_view", False):
        memory = memory.all_input_nodes[0]
    return str(memory.target).startswith(_BLANK)


def launches_on_integers(node: fx.Node) -> bool:
    """Such a kernel may take them for indices, and must not be given made-up ones."""
    if node.target is not torch.ops.cupola.triton.default:
        return False
    memories: Any = node.args[0]
    wide = (x for x in memories if x.meta["val"].dtype in (torch.int32, torch.int64))
    return not all(map(is_blank, wide))
