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


class Block(nn.Module):
    """Layers on a channels-last image, with the input added where it fits."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        y = self.layers(x.movedim(-1, 1)).movedim(1, -1)
        return y + x if y.shape == x.shape else y


def activation(draw, channels):
    kinds = [nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU, nn.Identity, lambda: nn.PReLU(channels)]
    return draw.choice(kinds)()


def stem(seed):
    draw = random.Random(seed)
    layer = nn.Conv2d(
        draw.choice([1, 3, 3, 4]),
        draw.choice([10, 32, 64, 96]),
        kernel_size=[draw.choice([2, 3, 7]) for _ in range(2)],
        stride=[draw.choice([1, 2, 2, 4]) for _ in range(2)],
        padding=[draw.choice([0, 1, 3]) for _ in range(2)],
        dilation=[draw.choice([1, 1, 2]), 1],
    )
    x = randn(draw.choice([1, 2]), layer.in_channels, draw.randint(20, 70), draw.randint(20, 70))
    return nn.Sequential(layer, activation(draw, layer.out_channels)), [x]


def pooled_stem(seed):
    """With no ReLU, padding would show if it counted as zero."""
    draw = random.Random(seed)
    layers, inputs = stem(seed)
    window, dilation = draw.choice([(3, 1), (3, 1), (2, 1), ((2, 4), 1), (2, 2)])
    pool = nn.MaxPool2d(window, draw.choice([1, 2, 2]), seed % 2, dilation, ceil_mode=seed % 4 > 1)

    class Pooled(nn.Sequential):
        def forward(self, x):
            return super().forward(x).movedim(1, -1) * 2

    return Pooled(layers, pool), inputs


def first_layers():
    """Those of a ResNet, with the channels last in their result."""

    class Pooled(nn.Sequential):
        def forward(self, x):
            return super().forward(x).movedim(1, -1)

    return Pooled(nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)).eval()


def inverted_residual(seed):
    """By the seed's last two bits: with the expansion or not, and with the projection or not."""
    draw = random.Random(seed)
    wide = draw.choice([24, 72, 96, 240, 576])
    narrow = draw.choice([3, 16, 24, 40, 96]) if seed & 1 else wide
    window, dilation = draw.choice([(3, 1), (3, 1), (5, 1), (7, 1), (3, 2), ((1, 4), 1)])
    stride = draw.choice([1, 1, 2, (1, 3)])
    layers = []
    if seed & 1:
        first = (3, 2, 1) if narrow == 3 else (1,)
        layers += [nn.Conv2d(narrow, wide, *first), activation(draw, wide)]
    if draw.random() < 0.3:
        layers.append(nn.ZeroPad2d((0, 1, 2, 1)))
    padding = draw.choice([0, 1, 1, 2])
    layers += [nn.Conv2d(wide, wide, window, stride, padding, dilation, groups=wide)]
    layers.append(activation(draw, wide))
    if seed & 2:
        layers.append(nn.Conv2d(wide, draw.choice([narrow, narrow, 10, 64]), 1))
    x = randn(draw.choice([1, 2]), draw.randint(14, 30), draw.randint(14, 37), narrow)
    return Block(*layers), [x]


def gate(seed):
    """Squeeze and excite, or for seeds that three divides just its two layers."""
    draw = random.Random(seed)
    channels, hidden = draw.choice([16, 72, 480, 1152]), draw.choice([4, 10, 48])

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(channels, hidden, 1),
                activation(draw, hidden),
                nn.Conv2d(hidden, channels, 1),
                nn.Hardsigmoid(),
            )

        def forward(self, x):
            x = x.movedim(-1, 1)
            return self.layers(x.mean((2, 3), keepdim=True) if seed % 3 else x).movedim(1, -1)

    image = [draw.randint(3, 14) if seed % 3 else 1 for _ in range(2)]
    return Gate(), [randn(draw.choice([1, 3]), *image, channels) + randn(channels)]


def normed(seed):
    """Odd seeds keep the normalised rows too. Some rows lie far from zero."""
    draw = random.Random(seed)
    width = draw.choice([48, 96, 320, 768])
    norm = draw.choice([nn.LayerNorm, nn.LayerNorm, nn.RMSNorm])(width, eps=1e-5)
    for parameter in norm.parameters():
        parameter.add_(randn(width) / 4)

    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = norm, nn.Linear(width, draw.choice([50, 96, 264]))

        def forward(self, x):
            y = self.norm(x)
            return (F.gelu(self.layer(y)), y)[: 1 + seed % 2]

    rows = draw.choice([1, 3]), draw.choice([7, 30, 64, 197])
    return Normed(), [randn(*rows, width) + 30 * randn(*rows, 1) ** 3 / 8]


def deep(seed):
    """Few results from long sums: a convolution, or for odd seeds a matmul before a norm."""
    draw = random.Random(seed)
    if seed % 2 == 0:
        layers = nn.Conv2d(256, draw.choice([40, 128]), 3, padding=1), nn.ReLU()
        return Block(*layers), [randn(1, draw.randint(4, 7), 7, 256)]
    layers = nn.Linear(3072, 96), nn.LayerNorm(96)
    return nn.Sequential(*layers), [randn(draw.choice([9, 40]), 3072)]


def siblings(seed):
    """Projections of separate inputs, or for odd seeds a strided block's two convolutions."""
    draw = random.Random(seed)
    width = draw.choice([64, 136, 512])

    class Projections(nn.ModuleList):
        def forward(self, *xs):
            return [layer(x).relu() for layer, x in zip(self, xs, strict=True)]

    class Branches(nn.ModuleList):
        def forward(self, x):
            return [layer(x.movedim(-1, 1)).movedim(1, -1) for layer in self]

    if seed % 2:
        layers = [nn.Conv2d(width, 96, 3, 2, 1), nn.Conv2d(width, 48, 1, 2)]
        return Branches(layers), [randn(1, draw.randint(9, 30), 14, width)]
    count = draw.choice([2, 3])
    layers = [nn.Linear(width, draw.choice([96, 96, 264])) for _ in range(count)]
    return Projections(layers), [randn(draw.choice([50, 64]), width) for _ in range(count)]


def case(family, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        return family(seed)
