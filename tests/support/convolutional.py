"""Seeded blocks of UNets and upscalers, on channels-last images of awkward sizes."""

import math
import os
import random

import torch
import torch.nn.functional as F
from torch import nn, randn

from support.harness import Parts


def has_tma():
    limits = os.environ.get("CUPOLA_LIMITS") or "sm_90"
    return torch.cuda.get_device_capability() == (9, 0) and limits == "sm_90"


def channels_last(function, prepare=lambda x: x, **parts):
    """A model of `function(model, *images)`, which sees its images with their channels second."""

    def forward(model, *images):
        results = function(model, *(prepare(x).movedim(-1, 1) for x in images))
        if isinstance(results, tuple):
            return [result.movedim(1, -1) for result in results]
        return results.movedim(1, -1)

    return Parts(forward, **parts)


def convolution(rank, *args, **kwargs):
    return getattr(nn, f"Conv{rank}d")(*args, **kwargs)


def image_of(draw, rank, pixels):
    """[images, sizes...] with about so many pixels."""
    images = draw.choice([1, 1, 2, 3])
    side = (pixels / images) ** (1 / rank)
    return [images, *(math.ceil(side * draw.uniform(0.9, 1.3)) for _ in range(rank))]


def pixels_for(layer, microseconds):
    """Roughly how many results of a layer take so long at an H100's limits."""
    width = layer.in_channels + layer.out_channels
    return int(microseconds * min(4e8 / layer.weight.numel(), 1.5e6 / width))


def group_norm(groups, channels):
    norm = nn.GroupNorm(groups, channels)
    for parameter in norm.parameters():
        parameter.data += randn(channels) / 4
    return norm


def norm(seed, elements):
    """By the seed: alone, with a shift for each image, on a kept concatenation, with a residual."""
    draw = random.Random(seed)
    groups, size = draw.choice([(32, 10), (32, 4), (8, 16), (24, 1), (3, 20), (4, 5), (2, 64)])
    channels = groups * size
    image = image_of(draw, draw.choice([2, 2, 3]), max(elements // channels, 250))
    x, y = (randn(*image, channels) * 2 + randn(channels) for _ in range(2))
    functions = [
        lambda m, x, y: F.silu(m.norm(x)),
        lambda m, x, y: m.norm(x) * (1 + y[(..., *[slice(1)] * (len(image) - 1))]),
        lambda m, x, y: (m.norm(both := torch.cat([x[:, :8], y[:, 8:]], 1)), both),
        lambda m, x, y: (m.norm(x + y) + x).relu(),
    ]
    prepare = torch.neg if seed % 4 > 1 else lambda x: x
    return channels_last(functions[seed % 4], prepare, norm=group_norm(groups, channels)), [x, y]


def layer_and_norm(seed, elements, depth=32):
    """Odd seeds add a residual, and keep the sum too. The layer's bias is far from zero."""
    draw = random.Random(seed)
    groups, size = [(8, 4), (32, 1), (32, 10), (8, 16), (4, 6)][seed % 5]
    rank, channels = 3 if size == 1 else 2, groups * size
    layer = convolution(rank, depth, channels, 3 if depth > 8 else 1, padding="same")
    layer.bias.data += 10
    image = image_of(draw, rank, elements // channels)
    if depth <= 8 and image[0] > 1:  # A tile of `mma.sync` must lie within an image.
        image[1:3] = [16 * math.ceil(side / 16) for side in image[1:3]]

    def forward(m, x, skip):
        y = m.layer(x) + skip if seed % 2 else m.layer(x)
        return (F.silu(m.norm(y)), y)[: 1 + seed % 2]

    model = channels_last(forward, layer=layer, norm=group_norm(groups, channels))
    return model, [randn(*image, depth), randn(*image, channels)]


def upsampled(seed, microseconds):
    """Nearest-neighbour doubling, or pixels that repeat along one axis, and then a layer."""
    draw = random.Random(seed)
    rank, window, padding, repeats = [
        (2, 3, 1, (2, 2)),
        (3, 3, 1, (2, 2, 2)),
        (2, (5, 3), (2, 0), (2, 2)),
        (2, (3, 4), (1, 3), (1, 3)),
        (3, 3, (1, 2, 1), (1, 2, 2)),
    ][seed % 5]
    depth, columns = draw.choice([16, 40, 64]), draw.choice([12, 32, 72])

    def forward(m, x):
        if max(repeats) == 2:
            return F.leaky_relu(m.layer(F.interpolate(x, scale_factor=repeats)))
        return m.layer(x[..., None].expand(*x.shape, repeats[1]).flatten(-2))

    layer = convolution(rank, depth, columns, window, padding=padding)
    image = image_of(draw, rank, pixels_for(layer, microseconds) // math.prod(repeats))
    return channels_last(forward, layer=layer), [randn(*image, depth)]


def joined(seed, microseconds):
    """A layer on a concatenation, with a residual. It is pointwise if three divides the seed."""
    draw = random.Random(seed)
    widths = [64, 128, 40] if seed % 3 == 0 else draw.choice([[64, 32, 32], [24, 3, 16], [32, 32]])
    rank, columns = draw.choice([2, 2, 3]), draw.choice([32, 64])
    layer = convolution(rank, sum(widths), columns, 3 if seed % 3 else 1, padding="same")
    model = channels_last(lambda m, skip, *xs: skip + 0.2 * m.layer(torch.cat(xs, 1)), layer=layer)
    image = image_of(draw, rank, pixels_for(layer, microseconds))
    return model, [randn(*image, channels) for channels in (columns, *widths)]


def narrow(seed, microseconds):
    """A layer with no stride: on a volume for even seeds, and otherwise with few columns."""
    draw = random.Random(seed)
    rank = 3 - seed % 2
    layer = convolution(
        rank,
        draw.choice([16, 32, 40, 64] if seed % 2 else [1, 32, 32, 64]),
        draw.choice([3, 14, 32, 64] if seed % 2 else [32, 40, 64, 136]),
        kernel_size=[draw.choice([2, 3, 3, 3]) for _ in range(rank)],
        padding=[draw.choice([0, 1, 1, 2]) for _ in range(rank)],
        dilation=[draw.choice([1, 1, 1, 2]) for _ in range(rank)],
    )
    x = randn(*image_of(draw, rank, pixels_for(layer, microseconds)), layer.in_channels)
    return channels_last(lambda m, x: F.gelu(m.layer(x)), layer=layer), [x]


def case(family, seed, *args):
    torch.manual_seed(seed)
    with torch.no_grad():
        return family(seed, *args)
