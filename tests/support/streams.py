"""Seeded layers of awkward sizes that are large enough for the persistent form of a product."""

import random

import torch.nn.functional as F
from torch import nn, randn

from support.products import ACTIVATIONS


class Layer(nn.Module):
    """`run(layers, *inputs)`."""

    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.run(self.layers, *inputs)


def channels_last(layer, x):
    return layer(x.movedim(-1, 1)).movedim(1, -1)


def matmul(seed):
    """By the seed's last two bits: with the rows in another order or not, and a residual or not."""
    draw = random.Random(seed)
    depth, columns = draw.choice([(72, 520), (200, 264), (328, 56), (1096, 392)])
    batches = draw.choice([3, 7])
    rows = batches, 6_000_000 // (depth + columns) // batches + draw.randrange(128)
    activation = draw.choice(ACTIVATIONS)

    def run(layers, x, *skip):
        return activation(sum(skip, layers[0](x.transpose(0, 1) if seed & 1 else x)))

    skip = randn(*(rows[::-1] if seed & 1 else rows), columns)
    return Layer(run, nn.Linear(depth, columns)), [randn(*rows, depth), skip][
        : 2 if seed & 2 else 1
    ]


def one_wave(seed):
    """Tiles of 96 or 160 columns cover it once. Odd seeds have a residual."""
    draw = random.Random(seed)
    rows, columns = [(2040, 1272), (8100, 320), (1000, 1536), (4000, 360)][seed % 4]
    activation = draw.choice(ACTIVATIONS)
    layer = nn.Linear(draw.choice([1000, 2056]), columns)
    inputs = [randn(rows, layer.in_features), randn(rows, columns)][: 1 + seed % 2]
    return Layer(lambda layers, x, *skip: activation(sum(skip, layers[0](x))), layer), inputs


def deep_convolution(seed):
    """Many channels on few pixels, as in the middle of a UNet."""
    draw = random.Random(seed)
    layer = nn.Conv2d(draw.choice([960, 1280]), draw.choice([640, 1272]), 3, padding=1)
    x = randn(2, draw.randint(14, 16), draw.randint(14, 16), layer.in_channels)
    return Layer(lambda layers, x: F.silu(channels_last(layers[0], x)), layer), [x]


def busy_epilogue(seed):
    """Operands for each row and each column, two for each element, and results of other dtypes."""
    draw = random.Random(seed)
    rows, columns = draw.randint(9000, 10000), draw.choice([136, 200])

    def run(layers, x, gate, skip, scale):
        y = layers[0](x.transpose(0, 1))
        z = y * gate + skip * scale
        return z.half() if seed % 2 else (z, y > 100, y)

    sizes = [(2, rows, 96), (rows, 2, columns), (rows, 2, columns), (rows, 2, 1)]
    return Layer(run, nn.Linear(96, columns)), [randn(size) for size in sizes]


def convolution(seed):
    """Odd seeds pad the image unevenly first."""
    draw = random.Random(seed)
    layer = nn.Conv2d(
        draw.choice([64, 72, 120]),
        draw.choice([64, 136, 256]),
        kernel_size=draw.choice([(3, 3), (1, 5), (4, 2)]),
        stride=[draw.choice([1, 1, 2, 3]) for _ in range(2)],
        padding=[draw.choice([0, 1, 2]) for _ in range(2)],
        dilation=[draw.choice([1, 1, 2]) for _ in range(2)],
    )
    height, width = (stride * draw.randint(17, 24) + draw.randrange(3) for stride in layer.stride)

    def run(layers, x):
        return F.gelu(channels_last(layers[0], F.pad(x, (0, 0, 0, 3, 1, 0)) if seed % 2 else x))

    images = 2_200_000_000 // (400 * layer.weight.numel())
    return Layer(run, layer), [randn(images, height, width, layer.in_channels)]


def shortcut(seed):
    """The end of a residual block with a projection, which for odd seeds has a stride."""
    draw = random.Random(seed)
    narrow, wide = draw.choice([(64, 64), (40, 136)])
    columns, stride, window = draw.choice([200, 256]), 1 + seed % 2, draw.choice([1, 3])
    height, width = draw.randint(20, 30), draw.randint(20, 30)

    def run(layers, x, skip):
        return F.relu(channels_last(layers[0], x) + channels_last(layers[1], skip))

    main = nn.Conv2d(narrow, columns, window, padding="same")
    inputs = [randn(37, height, width, narrow), randn(37, stride * height, stride * width, wide)]
    return Layer(run, main, nn.Conv2d(wide, columns, 1, stride, bias=seed % 3 > 0)), inputs


def thin_convolution(seed):
    """With no stride, and weights that fit in shared memory, a tile can be a patch."""
    draw = random.Random(seed)
    window, dilation = draw.choice([((3, 3), 1), ((3, 2), (1, 3)), ((1, 5), 2)])
    padding = [draw.choice([0, 1, 2]) for _ in range(2)]
    layer = nn.Conv2d(draw.choice([56, 64]), draw.choice([56, 64]), window, 1, padding, dilation)
    x = randn(23, draw.randint(40, 50), draw.randint(40, 50), layer.in_channels)
    skip = randn(23, *channels_last(layer, x[:1]).shape[1:])

    def run(layers, x, skip):
        return F.relu(channels_last(layers[0], x) + skip)

    return Layer(run, layer), [x, skip]


def relay(seed):
    """A residual block's end and the next one's start. Odd seeds project the shortcut."""
    draw = random.Random(seed)
    wide = draw.choice([128, 192] if seed % 2 else [128, 192, 256])
    size = 41, draw.randint(20, 30), draw.randint(20, 30)

    def run(layers, x, skip):
        y = F.relu(channels_last(layers[0], x) + channels_last(layers[1], skip))
        return y, F.gelu(channels_last(layers[2], y))

    shortcut = nn.Conv2d(wide, wide, 1) if seed % 2 else nn.Identity()
    layers = nn.Conv2d(40, wide, 1), shortcut, nn.Conv2d(wide, draw.choice([24, 64, 104]), 1)
    return Layer(run, *layers), [randn(*size, 40), randn(*size, wide)]
