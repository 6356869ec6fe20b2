"""Layers over signals, images and volumes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layers.layer import Layer, case, layer
from benchmarks.layers.sweep.draw import Draw, family


def _for(x: Tensor, name: str, owner: object = nn) -> Any:
    """The class or function for the rank of `x`, such as `Conv2d` for "Conv"."""
    return getattr(owner, f"{name}{x.dim() - 2}d")


@family
def channel_norm(d: Draw) -> Layer:
    x = d.any_grid()
    channels = x.shape[1]
    return layer(
        d.one(
            nn.GroupNorm(4, channels),
            _for(x, "BatchNorm")(channels),
            _for(x, "InstanceNorm")(channels, affine=True),
        ),
        x,
    )


@family
def convolution(d: Draw) -> Layer:
    x, taps = d.any_grid(), d.one(1, 3, 3, 5)
    outputs, stride = d.one(3, 32, 64, 128), d.one(1, 1, 2)
    return layer(_for(x, "Conv")(x.shape[1], outputs, taps, stride, taps // 2), x[:64])


@family
def grouped_convolution(d: Draw) -> Layer:
    x = d.any_grid()
    taps = d.one(*{3: (3, 15, 31), 4: (3, 5, 7, 13), 5: (3, 5)}[x.dim()])
    channels, stride, dilation = x.shape[1], d.one(1, 1, 2), d.one(1, 1, 2)
    groups, outputs = channels // d.one(1, 1, 1, 2, 4), channels * d.one(1, 1, 2)
    padding = taps // 2 * dilation
    return layer(_for(x, "Conv")(channels, outputs, taps, stride, padding, dilation, groups), x)


@family
def transposed_convolution(d: Draw) -> Layer:
    x, taps = d.any_grid(), d.one(2, 3, 4)
    return layer(_for(x, "ConvTranspose")(x.shape[1], d.one(3, 16, 64), taps, 2), x[:8])


@family
def pool(d: Draw) -> Layer:
    x, (window, stride) = d.any_grid(), d.one((2, 2), (3, 2), (3, 1), (5, 1), (7, 4))
    return layer(_for(x, d.one("MaxPool", "AvgPool"))(window, stride, (window - 1) // 2), x)


@family
def pool_with_indices(d: Draw) -> Layer:
    x, window = d.any_grid(), d.one(2, 3, 5)
    return layer(_for(x, "MaxPool")(window, 2, return_indices=True), x)


@family
def unpool(d: Draw) -> Layer:
    x = d.any_grid()
    pool = _for(x, "MaxPool")(2, return_indices=True)
    return case(lambda m, y, i: m(y, i, x.shape), _for(x, "MaxUnpool")(2), *pool(x))


@family
def adaptive_pool(d: Draw) -> Layer:
    x = d.any_grid()
    return layer(_for(x, d.one("AdaptiveAvgPool", "AdaptiveMaxPool"))(d.one(1, 3, 7)), x)


@family
def resize(d: Draw) -> Layer:
    mode, scale = d.one("nearest", "bilinear", "bicubic"), d.one(0.3, 0.5, 1.5, 2.0)
    antialias = mode != "nearest" and d.one(False, True)
    return case(lambda x: F.interpolate(x, None, scale, mode, antialias=antialias), d.grid())


@family
def resize_other_ranks(d: Draw) -> Layer:
    rank, scale = d.one(1, 3), d.one(0.5, 1.3, 2.0)
    mode = d.one("nearest", "area", "linear" if rank == 1 else "trilinear")
    return case(lambda x: F.interpolate(x, None, scale, mode), d.grid(rank))


@family
def sampling(d: Draw) -> Layer:
    d.dtype = torch.float
    x = d.grid(d.one(2, 2, 3))
    mode = d.one("bilinear", "nearest", "bicubic" if x.dim() == 4 else "bilinear")
    edge = d.one("zeros", "border", "reflection")
    points = d.noise(len(x), *x.shape[2:], x.dim() - 2).tanh()
    return case(lambda x, points: F.grid_sample(x, points, mode, edge, False), x, points)


@family
def padding(d: Draw) -> Layer:
    mode, margin = d.one("constant", "reflect", "replicate", "circular"), d.one(1, 3)
    return case(lambda x: F.pad(x, [margin] * 4, mode), d.grid())


@family
def movement(d: Draw) -> Layer:
    moves: dict[str, Callable[[Tensor], Tensor]] = {
        "channels last": lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "flip": lambda x: x.flip(-1),
        "roll": lambda x: x.roll((3, 3), (2, 3)),
        "shuffle": lambda x: F.channel_shuffle(x, 2),
        "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
        "every other": lambda x: x[..., ::2, ::2].contiguous(),
        "repeat": lambda x: x.repeat(1, 2, 1, 1),
    }
    return case(d.named(moves), d.grid())


@family
def concatenation(d: Draw) -> Layer:
    join, count, axis = d.one(torch.cat, torch.stack), d.one(2, 5, 40), d.one(0, 1, -1)
    d.elements //= count
    shape = d.one(d.grid, d.rows)().shape
    return case(lambda *parts: join(parts, axis), *(d.noise(*shape) for _ in range(count)))


@family
def windows(d: Draw) -> Layer:
    x, taps, stride = d.grid()[:4], d.one(2, 3, 7), d.one(2, 3)
    if d.one("unfold", "fold") == "unfold":
        return layer(nn.Unfold(taps, stride=stride), x)
    return layer(nn.Fold(x.shape[2], taps, stride=stride), F.unfold(x, taps, stride=stride))


@family
def strided(d: Draw) -> Layer:
    views: dict[str, Callable[[Tensor], Tensor]] = {
        "frames": lambda x: x.unfold(-1, 4, 2),
        "patches": lambda x: x.unfold(2, 7, 7).unfold(3, 7, 7),
        "diagonal": lambda x: x.diagonal(0, 2, 3),
        "transposed": lambda x: x.mT,
        "batch last": lambda x: x.permute(1, 2, 3, 0),
        "each twice": lambda x: x.repeat_interleave(2, -1),
    }
    view = d.named(views)
    return case(lambda x: view(x).clone(memory_format=torch.contiguous_format), d.grid())
