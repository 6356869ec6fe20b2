"""Every family of lowered ops, at sizes, dtypes and options that a seed draws."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layers.layer import Layer, case, ids, layer

T = TypeVar("T")


class Draw:
    """Keeps what it drew, as `words` that describe the layer."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self.words: list[str] = []
        self.dtype = self._random.choice([torch.half, torch.half, torch.bfloat16, torch.float])
        self.elements = self._random.choice([2**18, 2**21, 2**23, 2**25])

    def one(self, *choices: T) -> T:
        choice = self._random.choice(choices)
        self.words.append(getattr(choice, "__name__", str(choice)))
        return choice

    def noise(self, *shape: int) -> Tensor:
        """A size of -1 is what makes up about `elements`."""
        rest = max(self.elements // -math.prod(shape), 1) if -1 in shape else 0
        return torch.randn([rest if size < 0 else size for size in shape], dtype=self.dtype)

    def width(self) -> int:
        return self._random.choice([10, 48, 64, 197, 384, 768, 1000, 4096, 11008, 32000, 50257])

    def features(self) -> int:
        return self._random.choice([32, 64, 100, 256, 384, 768, 1024, 3072])

    def rows(self) -> Tensor:
        return self.noise(-1, self.width())

    def grid(self, rank: int = 2) -> Tensor:
        """A batch of signals, images or volumes, with the channels first."""
        sides = {1: (300, 1500, 16000), 2: (7, 14, 28, 56, 75, 128, 224), 3: (8, 16, 24, 40)}
        channels = self._random.choice([16, 24, 32, 64, 96, 116, 256])
        return self.noise(-1, channels, *[self._random.choice(sides[rank])] * rank)

    def any_grid(self) -> Tensor:
        return self.grid(self._random.choice([1, 2, 2, 3]))


FAMILIES: dict[str, Callable[[Draw], Layer]] = {}


def family(function: Callable[[Draw], Layer]) -> Callable[[Draw], Layer]:
    FAMILIES[function.__name__] = function
    return function


def _for(x: Tensor, name: str, owner: object = nn) -> Any:
    """The class or function for the rank of `x`, such as `Conv2d` for "Conv"."""
    return getattr(owner, f"{name}{x.dim() - 2}d")


@family
def activation(d: Draw) -> Layer:
    function: Any = d.one(F.gelu, F.silu, F.mish, F.softplus, F.elu, F.glu)
    return case(function, d.noise(-1, d.features()))


@family
def broadcast(d: Draw) -> Layer:
    x = d.grid()
    shape = d.one((x.shape[1], 1, 1), (len(x), 1, *x.shape[2:]), x.shape[3:])
    return case(d.one(torch.mul, torch.maximum, torch.atan2), x, d.noise(*shape))


@family
def reduction(d: Draw) -> Layer:
    functions = (torch.sum, torch.amax, torch.var, torch.argmax, torch.logsumexp, torch.mean)
    reduce: Any = d.one(*functions)
    axis = d.one(0, 1, -1)
    return case(lambda x: reduce(x, axis), d.grid() if axis == 1 else d.rows())


@family
def softmax(d: Draw) -> Layer:
    function, axis = d.one(F.softmax, F.log_softmax), d.one(1, -1, -1)
    return case(lambda x: function(x, axis), d.grid() if axis == 1 else d.rows())


@family
def row_norm(d: Draw) -> Layer:
    x = d.noise(-1, d.features())
    return layer(d.one(nn.LayerNorm, nn.RMSNorm)(x.shape[1], 1e-5), x)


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
def scan(d: Draw) -> Layer:
    axis = d.one(0, -1, -1)
    if d.one("cumsum", "cumsum", "cummax") == "cummax":
        return case(lambda x: x.cummax(axis)[0], d.rows())
    return case(lambda x: x.cumsum(axis), d.rows())


@family
def linear(d: Draw) -> Layer:
    rows, depth = d.one(1, 8, 77, 512, 4096), d.features()
    return layer(nn.Linear(depth, min(d.width(), 2**25 // rows)), d.noise(rows, depth))


@family
def batched_product(d: Draw) -> Layer:
    m, k, n = (d.one(4, 16, 49, 64, 197, 512) for _ in range(3))
    batch = max(d.elements // max(m * k, k * n, m * n), 1)
    return case(torch.bmm, d.noise(batch, m, k), d.noise(batch, k, n))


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
def adaptive_pool(d: Draw) -> Layer:
    x = d.any_grid()
    return layer(_for(x, d.one("AdaptiveAvgPool", "AdaptiveMaxPool"))(d.one(1, 3, 7)), x)


@family
def resize(d: Draw) -> Layer:
    mode, scale = d.one("nearest", "bilinear", "bicubic"), d.one(0.3, 0.5, 1.5, 2.0)
    antialias = mode != "nearest" and d.one(False, True)
    return case(lambda x: F.interpolate(x, None, scale, mode, antialias=antialias), d.grid())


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
    return case(moves[d.one(*moves)], d.grid())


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
def gather(d: Draw) -> Layer:
    x = d.rows()
    rows, width = x.shape
    kind = d.one("rows", "columns", "elements")
    if kind == "elements":
        return case(lambda x, i: x.gather(1, i), x, ids(width, rows, width // 2))
    axis = int(kind == "columns")
    return case(lambda x, i: x.index_select(axis, i), x, ids(x.shape[axis], x.shape[axis]))


@family
def bags(d: Draw) -> Layer:
    rows, width, bag = d.one(1000, 200_000), d.one(16, 64, 100, 256), d.one(1, 8, 100)
    count, module = d.one(64, 4096), nn.EmbeddingBag(rows, width, mode=d.one("sum", "mean", "max"))
    return layer(module, ids(rows, count * bag), torch.arange(count) * bag)


@family
def scatter(d: Draw) -> Layer:
    d.dtype = torch.float
    x, combine = d.noise(-1, d.one(1, 16, 64, 256)), d.one("sum", "mean", "amax", "amin")
    rows = max(len(x) // d.one(2, 30, 1000), 1)

    def reduce(x: Tensor, i: Tensor) -> Tensor:
        return x.new_zeros(rows, x.shape[1]).scatter_reduce(0, i[:, None].expand_as(x), x, combine)

    return case(reduce, x, ids(rows, len(x)))


@family
def indexed_write(d: Draw) -> Layer:
    x = d.rows()
    rows = torch.randperm(len(x))[: len(x) // 3 + 1]
    function = d.one(torch.index_copy, torch.index_add)
    return case(lambda x, i, y: function(x, 0, i, y), x, rows, d.noise(len(rows), x.shape[1]))


@family
def selection(d: Draw) -> Layer:
    x = d.rows()
    k = min(d.one(1, 5, 50, 300), x.shape[1])
    picks: dict[str, Callable[[Tensor], Tensor]] = {
        "topk": lambda x: x.topk(k)[0],
        "kthvalue": lambda x: x.kthvalue(k)[0],
        "median": lambda x: x.median(-1)[0],
    }
    return case(picks[d.one("topk", *picks)], x)


@family
def sort(d: Draw) -> Layer:
    axis = d.one(-1, -1, 0)
    return case(lambda x: tuple(x.sort(dim=axis, stable=True)), d.rows())


@family
def search(d: Draw) -> Layer:
    return case(torch.bucketize, d.rows(), d.noise(d.one(10, 256, 100_000)).sort()[0])


@family
def attention(d: Draw) -> Layer:
    keys, size, heads = d.one(49, 197, 1024, 4096), d.one(32, 64, 80, 128, 320), d.one(1, 8, 32)
    queries = d.one(1, 16, keys, keys)
    causal = queries == keys and d.one(False, True)
    batch = max(d.elements // (keys * heads * max(size, queries // 8)), 1)
    q, k, v = (d.noise(batch, heads, length, size) for length in (queries, keys, keys))
    return case(partial(F.scaled_dot_product_attention, is_causal=causal), q, k, v)


@family
def recurrent(d: Draw) -> Layer:
    kind, width, both = d.one(nn.LSTM, nn.GRU, nn.RNN), d.one(64, 256, 640), d.one(False, True)
    x = d.noise(d.one(20, 100, 500), d.one(1, 16, 128), width)
    return case(lambda m, x: m(x)[0], kind(width, width, d.one(1, 2), bidirectional=both), x)


@family
def fourier(d: Draw) -> Layer:
    d.dtype = torch.float
    transform = d.one(torch.fft.rfft, torch.fft.fft, torch.fft.rfft2)
    x = d.grid() if transform is torch.fft.rfft2 else d.noise(-1, d.one(64, 400, 1021, 4096, 16000))
    return case(lambda x: transform(x).abs(), x)


@family
def distances(d: Draw) -> Layer:
    d.dtype = torch.float
    points, width, p = d.one(100, 2000), d.one(3, 64, 512), d.one(1.0, 2.0)
    return case(lambda a, b: torch.cdist(a, b, p), d.noise(points, width), d.noise(points, width))
