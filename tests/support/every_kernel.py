"""A model with every kind of kernel. As a program, it compiles that for the targets it is given."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, randn
from torchvision.ops import nms, roi_align

from support import convolutional, few_rows, narrow_layers, normed, products
from support.harness import build, place


def nvrtc_in(name):
    """The library that `make test` unpacks as build/nvrtc-`name`, or None."""
    folder = Path(__file__).parents[2] / f"build/nvrtc-{name}"
    return next(folder.glob("nvidia/*/lib/libnvrtc.so.*"), None)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.GELU(), nn.Linear(*widths[1:]))


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def attend_to_cache(query, cache, mask):
    return F.scaled_dot_product_attention(query, cache, cache, mask[None], enable_gqa=True)


def attend_with_added_mask(x):
    return (x @ x.mT + x.new_full((2048, 2048), -1e4).triu(1)).softmax(-1) @ x


def warp(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


def in_bytes(x):
    return (x * 32).round().clamp(-128, 127).char().to(x.dtype) * 2**-5


class InBytes(nn.Module):
    """Layers in turn, whose inputs and weights are quantised."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = torch.func.functional_call(layer, {"weight": in_bytes(layer.weight)}, in_bytes(x))
        return x


def persistent():
    """Layers whose kernels are persistent on Hopper, each with its inputs."""
    return [
        (nn.Linear(64, 384), [randn(40_000, 64)]),
        (nn.Linear(2048, 1024), [torch.empty(8192, 2048)]),
        (mlp(64, 256, 64), [randn(50_000, 64)]),
        (attend, [torch.empty(1, 16, 4096, 64)]),
    ]


def normed_layer(size):
    layers = nn.Sequential(nn.Conv2d(32, 32, size, padding=size // 2), nn.GroupNorm(8, 32))
    model = convolutional.channels_last(lambda m, x: m.layers(x), layers=layers)
    return model, [torch.empty(1, 1024, 1024, 32)]


def others():
    block = [nn.Conv2d(24, 144, 1), nn.ReLU6(), nn.Conv2d(144, 144, 3, padding=1, groups=144)]
    return [
        (products.Block(*block, nn.ReLU6(), nn.Conv2d(144, 24, 1)), [randn(1, 56, 56, 24)]),
        (products.Block(nn.Conv2d(128, 128, 3, padding=1)), [randn(1, 28, 28, 128)]),
        (products.Block(InBytes(*block[::2], nn.Conv2d(144, 24, 1))), [randn(1, 56, 56, 24)]),
        (InBytes(nn.Linear(64, 256), nn.Linear(256, 64)), [torch.empty(50_000, 64)]),
        products.case(products.normed, 1),
        (gate := normed.across_norm(768, 2304, gated=True), normed.inputs_for(gate, 128)),
        products.case(products.gate, 1),
        products.case(products.pooled_stem, 3),
        (products.first_layers(), [torch.empty(64, 3, 224, 224)]),
        (narrow_layers.Fp8Layer(512, 1024), [torch.empty(4096, 1024)]),
        products.case(products.deep, 0),
        (step := few_rows.Step("qwen"), step.inputs(2)),
        (few_rows.Narrow(512, 256, kind="u4", group=128, zero=True), [randn(1, 512)]),
        convolutional.case(convolutional.narrow, 4, 4),
        normed_layer(3),
        (nn.Conv1d(64, 64, 15, groups=64), [randn(8, 64, 1000)]),
        (nn.MaxPool2d(3, 2, return_indices=True), [randn(8, 32, 64, 64)]),
        (nn.AdaptiveAvgPool2d(6), [randn(1, 512, 65, 65)]),
        (warp, [randn(1, 3, 200, 200), randn(1, 200, 200, 2)]),
        (mlp(32, 64, 32), [randn(300, 32)]),
        (lambda x: (attend(x), attend(x.double())), [randn(1, 2, 40, 32)]),
        (lambda x: attend(in_bytes(x)), [randn(1, 2, 40, 32)]),
        (attend_with_added_mask, [torch.empty(2, 16, 2048, 64)]),
        (attend_to_cache, [randn(1, 8, 1, 128), randn(1, 2, 2048, 128), randn(2048) > 0]),
        (attend_to_cache, [randn(1, 4, 1, 32), randn(1, 1, 4096, 32), randn(4096) > 0]),
        (lambda x: (x.softmax(1), x.t().contiguous()), [randn(500, 20_000)]),
        (lambda x: (x.cumsum(1), x.index_add(0, x.argmax(1), x)), [randn(64, 64)]),
        (
            lambda x: (x.sort(), x.topk(9), x.median(1), torch.bucketize(x, x[0])),
            [randn(9, 20_000)],
        ),
        (lambda x: (x.cumsum(0), x[x > 0], x.index_put([x.long()], x, True)), [randn(200_000)]),
        (lambda x: x.new_zeros(999, 4000).scatter(1, x.long(), x), [torch.rand(999, 200)]),
        (nn.EmbeddingBag(9, 8), [torch.randint(9, (4, 40))]),
        (
            lambda x, stack, ids: stack[ids] @ x,
            [randn(99, 256, 1), randn(4, 256, 256), torch.randint(4, [99])],
        ),
        (
            lambda x, stack, ids: stack[ids] @ x,
            [randn(2000, 64, 1), randn(4, 256, 64), torch.randint(4, [2000])],
        ),
        (nn.LSTM(8, 256), [randn(50, 4, 8)]),
        (nn.GRU(8, 1024), [torch.empty(4, 256, 8)]),
        (lambda x: torch.fft.rfft(x.float()).abs(), [randn(9, 120)]),
        (lambda x, b: roi_align(x, [b[nms(b, b[:, 0], 0.5)]], 2), [randn(1, 8, 9, 9), randn(9, 4)]),
    ]


class Apart(nn.Module):
    """Layers that have nothing to do with each other."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.owned = nn.ModuleList(each for each in layers if isinstance(each, nn.Module))

    def forward(self, *inputs):
        return [layer(*own) for layer, own in zip(self.layers, inputs, strict=True)]


def build_apart(cases, target):
    layers, inputs = zip(*cases, strict=True)
    model = Apart(layers).eval().half()
    return build(model, place(inputs, "cpu", torch.float16), target=target)


if __name__ == "__main__":
    for target in sys.argv[1:]:
        torch.manual_seed(0)
        build_apart(persistent() + others(), target)
    # For sm_100 a library takes this layer, so its mma.sync form needs an older GPU.
    build_apart([normed_layer(1)], "sm_89")
