"""Adds nodes to the core's graph, in PyTorch's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cupola import _core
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
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class Builder:
    """With `narrows_products`, the core will compute every float32 matmul in 16 bits."""

    def __init__(self, tf32: TF32, narrows_products: bool) -> None:
        self.graph = _core.Graph()
        self.tf32 = tf32
        self.narrows_products = narrows_products
        self.dtypes: set[torch.dtype] = set()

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
        graph = self.graph
        value = graph.add(op, [x.value for x in operands], attributes, _DTYPE_NAMES[dtype], shape)
        result = Tensor(self, value, _DTYPES[graph.dtype(value)], tuple(graph.shape(value)))
        self.dtypes.add(result.dtype)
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
        if dtype in (torch.float16, torch.bfloat16) and isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
        return self.literal(value, dtype, shape)

    def iota(self, shape: Shape, axis: int = 0) -> Tensor:
        return self.add("iota", (), torch.int64, shape, axis=axis % len(shape))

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
    """

    builder: Builder
    dtype: torch.dtype
    shape: Shape
    device: torch.device
    count: int = 1
    traced: Any = None

    def cast(self, x: Operand) -> Tensor:
        """An operand in the result's dtype, which is the one that most ops compute in."""
        return x.to(self.dtype) if isinstance(x, Tensor) else self.builder.literal(x, self.dtype)

    def full(self, value: Operand) -> Tensor:
        return self.builder.align([value], self.dtype, self.shape, exact=False)[0]
