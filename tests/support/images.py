"""Seeded depthwise convolutions, pools and resamplings of awkward sizes, in every layout."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn, randn


class Laid(nn.Module):
    """A layer whose first input, and whose results, may each have their channels last."""

    def __init__(self, layer, reads_last, writes_last):
        super().__init__()
        self.layer, self.reads_last, self.writes_last = layer, reads_last, writes_last

    def forward(self, x, *others):
        results = self.layer(x.movedim(-1, 1) if self.reads_last else x, *others)
        results = results if isinstance(results, tuple) else (results,)
        return [y.movedim(1, -1) if self.writes_last else y for y in results]


def image(draw, channels, least):
    """Some lines are whole runs of 16 bytes."""
    sizes = [low + draw.randint(0, [150, 20, 6][len(least) - 1]) for low in least]
    if draw.random() < 0.6:
        sizes[-1] += -sizes[-1] % 8
    return randn(draw.choice([1, 2, 3]), channels, *sizes)


def stencil(draw):
    rank = draw.choice([1, 2, 2, 2, 3])
    longest = [[4, 15, 31, 40, 67], [2, 3, 3, 5, 7, 13], [2, 3, 3, 4]][rank - 1]
    window = [draw.choice([1, *longest]) for _ in range(rank - 1)] + [draw.choice(longest)]
    strides = [draw.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
    dilations = [draw.choice([1, 1, 1, 2, 3]) for _ in range(rank)]
    padding = [draw.choice([0, size // 2, size // 2]) for size in window]
    spans = [size * dilation for size, dilation in zip(window, dilations, strict=True)]
    return (window, strides, padding, dilations), spans


def convolution(draw):
    geometry, spans = stencil(draw)
    inputs, outputs = draw.choice([(1, 1), (1, 1), (1, 1), (1, 2), (1, 3), (2, 2), (4, 4), (6, 1)])
    groups = draw.choice([1, 3, 8, 10, 29])
    layer = getattr(nn, f"Conv{len(spans)}d")(
        groups * inputs, groups * outputs, *geometry, groups=groups, bias=draw.random() < 0.7
    )
    activation = draw.choice([nn.Identity, nn.SiLU, lambda: nn.PReLU(groups * outputs)])
    return nn.Sequential(layer, activation()), [image(draw, groups * inputs, spans)]


def pool(draw):
    geometry, spans = stencil(draw)
    ceil_mode = draw.random() < 0.3
    if draw.random() < 0.6:
        layer = getattr(nn, f"MaxPool{len(spans)}d")(*geometry, ceil_mode=ceil_mode)
    else:
        layer = getattr(nn, f"AvgPool{len(spans)}d")(*geometry[:3], ceil_mode, draw.random() < 0.5)
    # Mostly negative, so that padding would show if it counted as zero.
    return layer, [image(draw, draw.choice([1, 3, 8, 20]), spans) - 2]


def maxima(draw):
    """With ties. Half of the windows tile the image, and those are unpooled too."""
    (window, strides, padding, dilations), spans = stencil(draw)
    x = image(draw, draw.choice([3, 8]), spans).round()
    pooling, unpooling = (getattr(F, f"max_{op}{len(spans)}d") for op in ("pool", "unpool"))

    def tiled(x):
        best, indices = pooling(x, window, window, padding, return_indices=True)
        return indices, unpooling(best * 2, indices, window, window, padding, x.shape[2:])

    def sliding(x):
        return pooling(x, window, strides, padding, dilations, return_indices=True)

    return draw.choice([tiled, sliding]), [x]


def adaptive(draw):
    rank = draw.choice([1, 2, 2, 3])
    sizes = [draw.choice([1, 2, 6, 8, 11]) for _ in range(rank)]
    kind = draw.choice(["Avg", "Avg", "Avg", "Max"])
    layer = getattr(nn, f"Adaptive{kind}Pool{rank}d")(sizes)
    return layer, [image(draw, draw.choice([1, 3, 16]), [5] * rank)]


def resize(draw):
    mode, rank = draw.choice([("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
    x = image(draw, draw.choice([1, 3, 8]), [2] * rank)
    sizes = [draw.choice([size, 2 * size, 8, draw.randint(1, 40)]) for size in x.shape[2:]]
    options = {"size": sizes, "mode": mode, "align_corners": draw.random() < 0.3}
    return functools.partial(F.interpolate, **options), [x]


def antialias(draw):
    x = image(draw, draw.choice([1, 3, 8]), [20, 30])
    # Eager on the CPU repeats the first row of a result that is one pixel wide.
    sizes = [draw.choice([least, 4, 8, draw.randint(2, 60)]) for least in (1, 2)]
    options = {"mode": draw.choice(["bilinear", "bicubic"]), "align_corners": draw.random() < 0.3}

    def shrink(x):  # Eager has no 16-bit kernel for the CPU.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.interpolate(wide, sizes, antialias=True, **options).to(x.dtype)

    return shrink, [x]


def sample(draw):
    rank = draw.choice([2, 2, 3])
    x = image(draw, draw.choice([1, 3, 8, 20, 32]), [1] * rank)
    # Exact in every dtype, and never halfway between two pixels.
    points = [draw.randint(1, 12) for _ in range(rank)]
    grid = torch.randint(-40, 40, (len(x), *points, rank)) / 32 + 1 / 64
    options = {
        "mode": draw.choice(["bilinear", "bilinear", "nearest", "bicubic"][: 6 - rank]),
        "padding_mode": draw.choice(["zeros", "border", "reflection"]),
        "align_corners": draw.random() < 0.5,
    }

    def wide(x, grid):  # Eager would work out the positions in 16 bits.
        dtype = torch.promote_types(x.dtype, torch.float32)
        return F.grid_sample(x.to(dtype), grid.to(dtype), **options).to(x.dtype)

    return wide, [x, grid]


def case(family, seed):
    """The seed's last two bits give the layouts."""
    torch.manual_seed(seed)
    layer, (x, *others) = family(random.Random(f"{family.__name__} {seed}"))
    reads_last, writes_last = bool(seed & 1), bool(seed & 1) != bool(seed & 2)
    x = x.movedim(1, -1).contiguous() if reads_last else x
    return Laid(layer, reads_last, writes_last).eval().requires_grad_(False), [x, *others]
