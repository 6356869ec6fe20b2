"""Complex numbers, which the IR lacks, as their real and imaginary parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from cupola.errors import UnsupportedError
from cupola.lower import indexing, pointwise, views  # noqa: F401 (they lower the parts)
from cupola.lower.builder import Result
from cupola.lower.padding import constant_pad
from cupola.lower.registry import Lowering, aten, lowered_ops, lowers, lowers_complex
from cupola.lower.tensor import Operand, Shape, Tensor, stack


@dataclass(frozen=True)
class Complex:
    """The parts have one dtype and one shape."""

    real: Tensor
    imag: Tensor
    _pairs: Tensor | None = None

    @staticmethod
    def of_pairs(x: Tensor) -> "Complex":
        real, imag = (x.slice(-1, index, 1).squeeze(-1) for index in (0, 1))
        return Complex(real, imag, x)

    def pairs(self) -> Tensor:
        """With the parts along a last axis. If they came from such a tensor, it is that one."""
        return self._pairs or stack([self.real, self.imag], -1)

    @property
    def dtype(self) -> torch.dtype:
        return self.real.dtype.to_complex()

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def rank(self) -> int:
        return self.real.rank

    def scaled(self, factor: Operand) -> "Complex":
        return Complex(self.real * factor, self.imag * factor, self.pairs() * factor)

    def reshape(self, shape: Shape) -> "Complex":
        pairs = self._pairs and self._pairs.reshape([*shape, 2])
        return Complex(self.real.reshape(shape), self.imag.reshape(shape), pairs)


Number: TypeAlias = "Complex | Operand | complex"


def part_of(out: Result) -> Result:
    """The type of each part of a result."""
    if out.dtype == torch.complex32:
        raise UnsupportedError("complex numbers of 16-bit parts")
    return replace(out, dtype=out.dtype.to_real())


def _promoted(out: Result, x: Number) -> Complex:
    """An operand in the result's dtype. It keeps its shape."""
    part = part_of(out)
    if isinstance(x, Complex | complex):
        return Complex(part.cast(x.real), part.cast(x.imag))
    real = part.cast(x)
    return Complex(real, out.builder.literal(0, part.dtype, real.shape))


@lowers_complex(aten.view_as_complex.default)
def view_as_complex(out: Result, x: Tensor) -> Complex:
    return Complex.of_pairs(part_of(out).cast(x))


@lowers_complex(aten.view_as_real.default)
def view_as_real(out: Result, x: Complex) -> Tensor:
    return x.pairs()


@lowers_complex(aten.complex.default)
def from_parts(out: Result, real: Tensor, imag: Tensor) -> Complex:
    return Complex(part_of(out).full(real), part_of(out).full(imag))


@lowers_complex(aten.polar.default)
def polar(out: Result, length: Tensor, angle: Tensor) -> Complex:
    return from_parts(out, length * angle.unary("cos"), length * angle.unary("sin"))


@lowers_complex(aten._to_copy.default, aten.to.dtype, aten.type_as.default)
def cast(out: Result, x: Complex | Tensor, *_: object, **__: object) -> Complex:
    if not out.dtype.is_complex:
        raise UnsupportedError("a cast that drops the imaginary part")
    return _promoted(out, x)


@lowers_complex(aten._conj.default, aten._conj_physical.default)
def conjugate(out: Result, x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


# How PyTorch takes the imaginary part of a conjugate.
lowers(aten._neg_view.default)(lambda out, x: -x)


@lowers_complex(aten.abs.default)
def absolute(out: Result, x: Complex) -> Tensor:
    return pointwise.hypot(out, x.real, x.imag)


@lowers_complex(aten.add.Tensor, aten.add.Scalar)
def add(out: Result, a: Number, b: Number, alpha: Number = 1) -> Complex:
    x, y = _promoted(out, a), _scaled(out, b, alpha)
    return Complex(x.real + y.real, x.imag + y.imag)


@lowers_complex(aten.sub.Tensor, aten.sub.Scalar)
def sub(out: Result, a: Number, b: Number, alpha: Number = 1) -> Complex:
    x, y = _promoted(out, a), _scaled(out, b, alpha)
    return Complex(x.real - y.real, x.imag - y.imag)


@lowers_complex(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(out: Result, a: Number, b: Number, alpha: Number = 1) -> Complex:
    return sub(out, b, a, alpha)


def _scaled(out: Result, x: Number, alpha: Number) -> Complex:
    return _promoted(out, x) if isinstance(alpha, int) and alpha == 1 else mul(out, x, alpha)


@lowers_complex(aten.mul.Tensor, aten.mul.Scalar)
def mul(out: Result, a: Number, b: Number) -> Complex:
    x, y = _promoted(out, a), _promoted(out, b)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@lowers_complex(aten.div.Tensor, aten.div.Scalar)
def div(out: Result, a: Number, b: Number) -> Complex:
    if isinstance(b, Complex | complex):
        raise UnsupportedError("a complex divisor")
    x, divisor = _promoted(out, a), part_of(out).cast(b)
    return Complex(x.real / divisor, x.imag / divisor)


@lowers_complex(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(out: Result, pieces: Sequence[Complex | Tensor], axis: int) -> Complex:
    promoted = [_promoted(out, x) for x in pieces]
    real, imag = [x.real for x in promoted], [x.imag for x in promoted]
    return Complex(views.cat(part_of(out), real, axis), views.cat(part_of(out), imag, axis))


@lowers_complex(aten.stack.default)
def stack_(out: Result, pieces: Sequence[Complex | Tensor], axis: int) -> Complex:
    shape = list(out.shape)
    shape[axis] = 1
    return cat(out, [x.reshape(shape) for x in pieces], axis)


@lowers_complex(aten.constant_pad_nd.default)
def pad(out: Result, x: Complex, widths: Shape, value: complex) -> Complex:
    real = constant_pad(part_of(out), x.real, widths, value.real)
    return Complex(real, constant_pad(part_of(out), x.imag, widths, value.imag))


def _on_each_part(lowering: Lowering, out: Result, x: object, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Complex):
        raise UnsupportedError("a real tensor that takes the shape of a complex one")
    real, imag = (lowering(part_of(out), part, *args, **kwargs) for part in (x.real, x.imag))
    return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))


_REARRANGING = (aten.neg.default, aten.index.Tensor, aten.index_select.default, aten.gather.default)
for _op, _lowering in lowered_ops().items():
    _is_view = _lowering.__module__ == views.__name__ and _lowering not in (views.cat, views.stack)
    if _is_view or _op in _REARRANGING:
        lowers_complex(_op)(partial(_on_each_part, _lowering))
