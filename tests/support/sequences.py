"""Seeded recurrent layers and Fourier transforms of awkward sizes, each with its inputs."""

import random

import torch
from torch import fft, nn, randn

from support.harness import Function

CELLS = [nn.LSTM, nn.GRU, nn.RNN, lambda *sizes, **o: nn.RNN(*sizes, nonlinearity="relu", **o)]
DTYPES = [torch.float16, torch.float32, torch.bfloat16, torch.float64, torch.float16]


def recurrent(seed, widths=(11, 20, 48, 100, 136, 300)):
    draw = random.Random(seed)
    cell, width = CELLS[seed % len(CELLS)], draw.choice(widths)
    steps, batch, features = draw.randint(3, 12), draw.choice([1, 3, 8, 19, 70]), draw.randint(1, 9)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    if cell is nn.LSTM and draw.random() < 0.5:
        options["proj_size"] = draw.randint(1, width - 1)
    layer = cell(features, width, **options)
    x = randn(batch, steps, features) if layer.batch_first else randn(steps, batch, features)
    hidden = randn(1 + layer.bidirectional, batch, layer.proj_size or width)
    return layer, [x, (hidden, randn(*hidden.shape[:2], width)) if cell is nn.LSTM else hidden]


def transform(seed, lengths=(1, 2, 3, 7, 12, 16, 30, 31, 45, 64, 77, 400, 1024, 3000)):
    """Over one axis or two, with scalar work on both sides."""
    draw = random.Random(seed)
    shape = [draw.choice(lengths), draw.choice(lengths[:9]), draw.randint(1, 21)]
    order = draw.sample(range(3), 3)
    # Export fails on axes that do not ascend.
    axes = sorted(map(order.index, [0, 1] if seed % 3 == 0 else [0]))
    shape = [shape[axis] for axis in order]
    options = {"dim": axes, "norm": draw.choice(["backward", "ortho", "forward"])}

    def function(x, y):
        kind, z = seed % 5, torch.complex(x, y + 1)
        if kind == 0:
            return fft.rfftn(x * y, **options).permute(order).abs()
        if kind == 1:
            return fft.irfftn(z, s=[shape[axis] for axis in axes], **options).relu()
        return torch.view_as_real([fft.fftn, fft.ifftn][seed % 2](x if kind == 2 else z, **options))

    return Function(function), [randn(shape), randn(shape)]
