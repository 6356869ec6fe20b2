"""Seeded matmuls and convolutions of awkward sizes, with work before and after them."""

import random

import torch
import torch.nn.functional as F
from torch import nn, randn


class Residual(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x, skip):
        return self.activation(self.layer(x) + skip)


def with_residual(layer, x, activation):
    # Scaled up, so that some sums pass the ceiling of a relu6.
    return Residual(layer, activation), [x, 4 * randn(layer(x).shape)]


ACTIVATIONS = [F.relu, F.relu6, F.gelu, F.silu, lambda x: x]


def convolution(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    groups = draw.choice([1, 1, 1, 2, 4])
    layer = getattr(nn, f"Conv{rank}d")(
        groups * draw.choice([3, 8, 20, 64, 136]),
        groups * draw.choice([1, 10, 24, 64]),
        kernel_size=[draw.choice([1, 3, 3, 4]) for _ in range(rank)],
        stride=[draw.choice([1, 1, 2]) for _ in range(rank)],
        padding=[draw.choice([0, 1, 2]) for _ in range(rank)],
        dilation=[draw.choice([1, 1, 2]) for _ in range(rank)],
        groups=groups,
        bias=draw.random() < 0.7,
    )
    image = [draw.randint(7, [90, 19, 9][rank - 1]) for _ in range(rank)]
    x = randn(draw.choice([1, 3]), *image, layer.in_channels)

    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return super().forward(x.movedim(-1, 1))

    if draw.random() < 0.7:
        return with_residual(ChannelsLast(layer), x, draw.choice(ACTIVATIONS))
    return with_residual(layer, x.movedim(-1, 1).contiguous(), draw.choice(ACTIVATIONS))


def linear(seed):
    draw = random.Random(seed)
    layer = nn.Linear(draw.choice([50, 64, 200, 1000, 2048]), draw.choice([1, 50, 96, 264]))
    x = randn(draw.choice([1, 5]), draw.choice([1, 30, 64, 197]), layer.in_features)
    return with_residual(layer, x, draw.choice(ACTIVATIONS))


def batched(seed):
    draw = random.Random(seed)
    m, n, k = (draw.choice([9, 40, 72, 130]) for _ in range(3))
    turn_a, turn_b = draw.random() < 0.5, draw.random() < 0.5

    class Product(nn.Module):
        def forward(self, a, b):
            product = (a.mT if turn_a else a).tanh() @ (b.mT if turn_b else b)
            return product * 0.1, product.abs()

    a, b = randn(2, 3, m, k), randn(2, 3, k, n)
    return Product(), [a.mT.contiguous() if turn_a else a, b.mT.contiguous() if turn_b else b]


def case(family, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        return family(seed)
