"""Images as the IR's ops take them: [images, pixels..., channels]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cupola.base.formula import Extent, greatest
from cupola.lower.tensor import Shape, Tensor, product, replaced


@dataclass(frozen=True)
class Layout:
    """How a tensor [..., channels, pixels...] takes that form, for an op that keeps channels apart.

    After a convolution, or whatever else moves axes, the channels go last, where the layers on
    either side want them. Otherwise the tensor is *planar*: each channel is an image of its own, so
    that nothing is transposed.
    """

    outer: tuple[Extent, ...]
    is_planar: bool

    @staticmethod
    def of(x: Tensor, spatial: int) -> "Layout":
        return Layout(x.shape[:-spatial], x.value not in x.builder.permuted)

    def enter(self, x: Tensor) -> Tensor:
        pixels = x.shape[len(self.outer) :]
        if self.is_planar:
            return x.reshape([product(self.outer), *pixels, 1])
        return x.reshape([product(self.outer[:-1]), self.outer[-1], *pixels]).move_axis(1, -1)

    def leave(self, images: Tensor) -> Tensor:
        x = images if self.is_planar else images.move_axis(-1, 1)
        return x.reshape([*self.outer, *images.shape[1:-1]])


@dataclass(frozen=True)
class Taps:
    """What each result of a `resample` reads along one axis. A position outside is skipped."""

    positions: Tensor
    weights: Tensor

    def along(self, axis: int, spatial: int) -> "Taps":
        """From tables [taps, results], which hold for every line along a spatial axis."""
        taps, results = self.positions.shape
        shape = [1, taps, *replaced([1] * spatial, axis, results)]
        weights = self.weights.broadcast(self.positions.shape)
        return Taps(self.positions.reshape(shape), weights.reshape(shape))


def resample(images: Tensor, axes: Sequence[Taps], pixels: Shape) -> Tensor:
    """The tables are [images, taps, pixels...], with size 1 along what they do not vary with."""
    operands, wide = [images], torch.promote_types(images.dtype, torch.float32)
    for taps, size in zip(axes, images.shape[1:-1], strict=True):
        positions = taps.positions.to(torch.int32 if greatest(size) < 2**30 else torch.int64)
        operands += [positions, taps.weights.to(wide).broadcast(positions.shape)]
    shape = [images.shape[0], *pixels, images.shape[-1]]
    return images.builder.add("resample", operands, shape=shape)
