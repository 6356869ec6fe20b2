"""Seeded quantised layers of awkward sizes, as PT2E writes them.

Scales are powers of two and biases whole multiples of them, so float32 computes each layer exactly,
ties are common, and an engine must give eager's very bits.
"""

import copy
import math
import random
from dataclasses import dataclass

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, randn

from support.harness import Parts, build, place, switched

ops = torch.ops.quantized_decomposed


@dataclass(frozen=True)
class Grid:
    """The values that a quantised tensor can have. A call rounds a tensor to them."""

    scale: float = 1 / 32
    zero: int = 0
    dtype: torch.dtype = torch.int8

    def _arguments(self):
        limits = torch.iinfo(self.dtype)
        return self.scale, self.zero, limits.min, limits.max, self.dtype

    def quantize(self, x):
        return ops.quantize_per_tensor(x, *self._arguments())

    def dequantize(self, q):
        return ops.dequantize_per_tensor(q, *self._arguments())

    def __call__(self, x):
        return self.dequantize(self.quantize(x))

    def draw(self, *shape):
        return self.quantize(2 * randn(shape))


SIGNED, UNSIGNED = Grid(), Grid(dtype=torch.uint8)
GRIDS = [SIGNED, SIGNED, UNSIGNED, Grid(zero=-128), Grid(zero=-7), Grid(1 / 16, 100, torch.uint8)]


class Layer(nn.Module):
    """A linear layer, or a convolution with these `options`, whose results are about 1."""

    def __init__(self, *shape, **options):
        super().__init__()
        self.options = options
        scale = 2.0 ** -round(math.log2(64 * math.sqrt(math.prod(shape[1:]))))
        self.register_buffer("weight", (randn(shape) * 40).round().clamp(-128, 127).char())
        self.register_buffer("scales", scale * 2.0 ** torch.randint(-1, 2, shape[:1]))
        self.register_buffer("zeros", torch.zeros(shape[0], dtype=torch.int64))
        self.register_buffer("bias", torch.randint(-16, 16, shape[:1]) / 32)

    def forward(self, x):
        weight = ops.dequantize_per_channel(
            self.weight, self.scales, self.zeros, 0, -128, 127, torch.int8
        )
        layer = F.linear if weight.dim() == 2 else getattr(F, f"conv{weight.dim() - 2}d")
        return layer(x, weight, self.bias, **self.options)


def _on_integers(layer, draw, shape):
    """A layer on channels-last integers, with a residual or not, that gives integers or floats."""
    given, skipped = draw.choice(GRIDS), draw.choice(GRIDS)
    result = draw.choice([*GRIDS, None, None])

    def forward(m, x, *skips):
        y = given.dequantize(x)
        y = m.layer(y.movedim(-1, 1)).movedim(1, -1) if m.layer.weight.dim() > 2 else m.layer(y)
        y = sum(map(skipped.dequantize, skips), y)
        return result.quantize(y) if result else y.relu()

    model, x = Parts(forward, layer=layer), given.draw(*shape)
    return model, [x, skipped.draw(*model(x).shape)] if draw.random() < 0.5 else [x]


def linear(seed):
    draw = random.Random(seed)
    depth, rows = draw.choice([50, 64, 208, 1000, 2048]), draw.choice([1, 30, 64, 197])
    return _on_integers(Layer(draw.choice([1, 50, 96, 272]), depth), draw, [2, rows, depth])


def convolution(seed):
    draw = random.Random(seed)
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 2])
    channels = draw.choice([3, 16, 40, 64, 144])

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    layer = Layer(
        *(groups * draw.choice([1, 10, 48, 64]), channels, *each(1, 3, 3, 4)),
        stride=each(1, 1, 2),
        padding=each(0, 1, 2),
        dilation=each(1, 1, 2),
        groups=groups,
    )
    image = each(*range(7, [90, 19, 9][rank - 1]))
    return _on_integers(layer, draw, [draw.choice([1, 3]), *image, groups * channels])


def depthwise(seed):
    draw = random.Random(seed)
    channels = draw.choice([24, 96])
    layer = Layer(channels, 1, 3, 3, stride=draw.choice([1, 2]), padding=1, groups=channels)
    return _on_integers(layer, draw, [2, draw.randint(7, 20), 15, channels])


def deep(seed):
    """Few results from long sums, which blocks or kernels share."""
    draw = random.Random(seed)
    if seed % 2:
        return _on_integers(Layer(96, 3072), draw, [draw.choice([9, 40]), 3072])
    return _on_integers(Layer(48, 512, 3, 3, padding=1), draw, [1, 5, 7, 512])


def large(seed):
    """Several waves of tiles."""
    draw = random.Random(seed)
    window, channels = [1, 1, 3][seed % 3], draw.choice([64, 128, 208])
    layer = Layer(draw.choice([64, 144, 256]), channels, window, window, padding=window // 2)
    model, inputs = _on_integers(layer, draw, [1, 8, 8, channels])
    return model, [torch.randint_like(x[0, 0, 0].expand(24, 53, 56, -1), 100) for x in inputs]


def projected(seed):
    """The end of a large bottleneck, and the projection on its shortcut."""
    draw = random.Random(seed)
    inner, outer, stride = [(64, 48, 1), (144, 256, 2)][seed % 2]
    columns, result = draw.choice([208, 256]), draw.choice(GRIDS[:3])

    def forward(m, x, skip):
        x, skip = (UNSIGNED.dequantize(each).movedim(-1, 1) for each in (x, skip))
        return result.quantize((m.last(x) + m.projection(skip)).relu()).movedim(1, -1)

    projection = Layer(columns, outer, 1, 1, stride=stride)
    model = Parts(forward, last=Layer(columns, inner, 1, 1), projection=projection)
    return model, [
        UNSIGNED.draw(20, 37, 56, inner),
        UNSIGNED.draw(20, 37 * stride, 56 * stride, outer),
    ]


def relayed(seed):
    """The end of a large bottleneck, and the start of the next."""
    inner, outer, columns = [(64, 256, 64), (144, 192, 112)][seed % 2]
    grid = [UNSIGNED, SIGNED][seed % 2]

    def forward(m, x, skip):
        y = grid.quantize((m.last(grid.dequantize(x)) + grid.dequantize(skip)).relu())
        return y, grid.quantize(m.first(grid.dequantize(y)).relu())

    model = Parts(forward, last=Layer(outer, inner), first=Layer(columns, outer))
    return model, [grid.draw(50021, inner), grid.draw(50021, outer)]


def stem(seed):
    """From a float image, with a max pool for odd seeds."""
    draw = random.Random(seed)
    window = draw.choice([3, 7])
    layer = Layer(draw.choice([32, 64]), 3, window, window, stride=2, padding=window // 2)
    given, result = draw.choice(GRIDS), draw.choice(GRIDS[:4])

    def forward(m, x):
        y = result(m.layer(given(x)))
        return result.quantize(F.max_pool2d(y, 3, 2, 1) if seed % 2 else y).movedim(1, -1)

    return Parts(forward, layer=layer), [randn(2, 3, draw.randint(20, 70), draw.randint(20, 70))]


def integers(seed):
    """Sums that float32 could not hold, of operands that lie either way round."""
    draw = random.Random(seed)
    m, n, k = draw.choice([24, 130]), draw.choice([8, 72]), draw.choice([40, 2048])
    a, b = (torch.randint(90, 128, shape, dtype=torch.int8) for shape in ((m, k), (n, k)))
    a[::3] = -a[::3] - 1
    if seed % 2:
        return Parts(lambda m, a: torch._int_mm(a, m.b.t()), b=nn.Buffer(b)), [a]
    return Parts(lambda m, a, b: torch._int_mm(a, b)), [a, b.t().contiguous()]


class Network(nn.Module):
    """A stem, a bottleneck with a projection, one without, and a depthwise layer."""

    def __init__(self, width=32):
        super().__init__()
        self.stem, self.projection = (
            Layer(width, 3, 3, 3, stride=2, padding=1),
            Layer(64, width, 1, 1),
        )
        self.blocks = nn.ModuleList(
            nn.ModuleList([Layer(32, n, 1, 1), Layer(32, 32, 3, 3, padding=1), Layer(64, 32, 1, 1)])
            for n in (width, 64)
        )
        self.depthwise = Layer(64, 1, 3, 3, padding=1, groups=64)

    def forward(self, image):
        after_relu = Grid(zero=-128)
        x = after_relu(F.max_pool2d(after_relu(self.stem(Grid(zero=3)(image)).relu()), 3, 2, 1))
        for number, (first, second, third) in enumerate(self.blocks):
            y = third(after_relu(second(after_relu(first(x).relu())).relu()))
            x = after_relu((SIGNED(y) + (x if number else SIGNED(self.projection(x)))).relu())
        return SIGNED.quantize(self.depthwise(x)).movedim(1, -1)


def case(family, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        return family(seed)


@torch.no_grad()
def assert_exact(compiled, model, inputs, device):
    """Against eager on the CPU, where no fast convolution rounds."""
    with switched(torch.backends.mkldnn, "enabled", False), torch.backends.nnpack.flags(False):
        expected = model(*inputs)
    actual = place(compiled(*place(inputs, device)), "cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=False)


def check_exact(model, inputs, device, **options):
    compiled = build(copy.deepcopy(model).to(device), place(inputs, device), **options)
    assert_exact(compiled, model, inputs, device)
    return compiled
