"""Adds nodes to the core's graph, in PyTorch's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cupola import _core
from cupola.base.float8 import FLOAT8
from cupola.base.formula import Extent, Formula, from_extent, greatest, same
from cupola.errors import UnsupportedError
from cupola.lower.tensor import Operand, Scalar, Shape, Tensor, broadcast_shapes
from cupola.options import TF32

_DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}

# Nothing computes in FP8. These ops take it, as a scatter that only copies does.
_TAKING_FLOAT8 = {
    *("cast", "quantize", "copy", "where", "eq", "ne", "lt", "le", "matmul", "convolution"),
    *("reshape", "permute", "broadcast", "slice", "pad", "unfold"),
    *("concat", "gather", "prefix", "overwrite"),
}


class Builder:
    """With `narrows_products`, the core will compute every float32 matmul in 16 bits.

    Attributes:
        may_count: Whether the graph may have sizes that depend on data.
        counts: Those sizes.
        assertions: Booleans that a call must find true, each by its message.
        conditions: What the lowerings need of the other sizes, which export may not have checked.
        code: The machine code that the graph's launches name.
        true_positions: Those of each mask that has been counted, by the mask's value.
        permuted: The values that follow from a `permute`, as a convolution's result does.
        tilings: By the value of a max pool's indices: its window and the size of its input, if
            its windows tile that.
    """

    def __init__(self, tf32: TF32, narrows_products: bool, may_count: bool = False) -> None:
        self.graph = _core.Graph()
        self.tf32 = tf32
        self.narrows_products = narrows_products
        self.dtypes: set[torch.dtype] = set()
        self.may_count = may_count
        self.counts: list[_core.Size] = []
        self.assertions: dict[str, Tensor] = {}
        self.conditions: list[Formula] = []
        self.true_positions: dict[int, Tensor] = {}
        self.code: dict[str, bytes] = {}
        self.permuted: set[int] = set()
        self.tilings: dict[int, tuple[Any, Shape]] = {}
        self._place = ""

    def set_origin(self, module: str, source: str) -> None:
        self.graph.set_origin(module, source)
        self._place = source

    def add(
        self,
        op: str,
        operands: Sequence[Tensor] = (),
        dtype: torch.dtype = torch.float32,
        shape: Shape = (),
        **attributes: Any,
    ) -> Tensor:
        """Appends a node. `dtype` and `shape` count only where the op declares them."""
        if dtype not in _DTYPE_NAMES:
            raise UnsupportedError(f"the dtype {dtype}")
        takes_float8 = op in _TAKING_FLOAT8 or attributes.get("combine") == "copy"
        if not takes_float8 and any(x.dtype in FLOAT8 for x in operands):
            raise UnsupportedError("arithmetic in FP8")
        graph = self.graph
        value = graph.add(op, [x.value for x in operands], attributes, _DTYPE_NAMES[dtype], shape)
        result = Tensor(self, value, _DTYPES[graph.dtype(value)], tuple(graph.shape(value)))
        self.dtypes.add(result.dtype)
        if op == "permute" or any(x.value in self.permuted for x in operands):
            self.permuted.add(value)
        return result

    def literal(self, value: Scalar, dtype: torch.dtype, shape: Shape = ()) -> Tensor:
        """A number throughout. For a 16-bit float it keeps float32's precision, as in eager."""
        if isinstance(value, _core.Size):
            return self.add("size", (), torch.int64, shape, of=[value]).to(dtype)
        if isinstance(value, complex):
            raise UnsupportedError("a complex number")
        if dtype.is_floating_point:
            value = float(value)
        elif dtype == torch.bool:
            value = int(bool(value))
        elif dtype in _DTYPE_NAMES:
            limits = torch.iinfo(dtype)
            value = (int(value) - limits.min) % 2**limits.bits + limits.min
        return self.add("literal", (), dtype, shape, value=value)

    def full(self, value: Scalar, dtype: torch.dtype, shape: Shape = ()) -> Tensor:
        """A number throughout, rounded as it would be if stored."""
        if dtype in (torch.float16, torch.bfloat16, *FLOAT8) and isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
        return self.literal(value, dtype, shape)

    def blank(self, dtype: torch.dtype, shape: Shape) -> Tensor:
        """Floats that may hold anything, and so need not be written."""
        return self.add("literal", (), dtype, shape, blank=1, value=0.0)

    def iota(self, shape: Shape, axis: int = 0) -> Tensor:
        return self.add("iota", (), torch.int64, shape, axis=axis % len(shape))

    def prefix(self, x: Tensor, count: Tensor) -> Tensor:
        """The first `count` elements of a vector."""
        if not self.may_count:
            raise UnsupportedError("a size that depends on data")
        size = _core.Size.symbol(f"count{len(self.counts)}", 0, greatest(x.shape[0]))
        if isinstance(size, int):
            return x
        self.counts.append(size)
        return self.add("prefix", [x, count], shape=[size])

    def is_counted(self, *sizes: Extent) -> bool:
        symbolic = (size for size in sizes if isinstance(size, _core.Size))
        return any(size.depends_on(count) for size in symbolic for count in self.counts)

    def require_equal(self, a: Extent, b: Extent) -> None:
        if self.is_counted(a - b):
            self._require(self.literal(a - b, torch.int64).eq(0), "sizes that do not match")
        elif not same(a, b):
            self.conditions.append(["Equality", from_extent(a), from_extent(b)])

    def require_at_most(self, a: Extent, b: Extent) -> None:
        """Counts are padded to their bounds, so nothing is read past one."""
        if not self.is_counted(a, b) and not _core.Size.is_less(a, b + 1):
            self.conditions.append(["LessThan", from_extent(a), from_extent(b)])

    def require_some(self, size: Extent) -> None:
        if self.is_counted(size):
            self._require(self.literal(size, torch.int64) > 0, "the extreme of no elements")

    def _require(self, condition: Tensor, fault: str) -> None:
        message = f"these inputs lead to {fault} at {self._place}"
        self.assertions[message] = condition & self.assertions.get(message, True)

    def align(
        self, operands: Sequence[Operand], dtype: torch.dtype, shape: Shape = (), *, exact: bool
    ) -> list[Tensor]:
        """Casts and broadcasts operands alike. Numbers stay `exact`, or are rounded to `dtype`."""
        shape = broadcast_shapes(shape, *(x.shape for x in operands if isinstance(x, Tensor)))
        number = self.literal if exact else self.full
        return [
            x.to(dtype).broadcast(shape) if isinstance(x, Tensor) else number(x, dtype, shape)
            for x in operands
        ]


@dataclass(frozen=True)
class Result:
    """The type that export found for an op's result, or for the first of `count` results.

    `traced` is export's fake tensor for the op's first argument, whose strides a few ops read.
    An op with several results is also shown its `node`.
    """

    builder: Builder
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    count: int = 1
    traced: Any = None
    node: torch.fx.Node | None = None

    def cast(self, x: Operand) -> Tensor:
        """An operand in the result's dtype, which is the one that most ops compute in."""
        return x.to(self.dtype) if isinstance(x, Tensor) else self.builder.literal(x, self.dtype)

    def full(self, value: Operand) -> Tensor:
        return self.builder.align([value], self.dtype, self.shape, exact=False)[0]
