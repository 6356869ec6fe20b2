"""Small models whose layers `quantize` takes, and ways to judge what it makes of them."""

import torch
from torch import nn

from support.harness import Parts, build, relative_error


def mlp(width=64, depth=2):
    layers = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers[:-1]).eval()


def resnet():
    """A first layer, a block with a residual, one with a projection and a depthwise layer."""

    def unit(inputs, outputs, size, **options):
        norm = nn.BatchNorm2d(outputs)
        nn.init.uniform_(norm.weight, 1, 2)
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, **options), norm)

    def forward(m, x):
        x = torch.max_pool2d(m.stem(x).relu(), 2)
        x = (m.second(m.first(x).relu()) + x).relu()
        x = (m.wide(x) + m.projection(m.depthwise(x))).relu()
        return x

    return Parts(
        forward,
        stem=unit(3, 32, 3),
        first=unit(32, 32, 3),
        second=unit(32, 32, 1),
        wide=unit(32, 64, 3),
        depthwise=unit(32, 32, 3, groups=32),
        projection=unit(32, 64, 1),
    )


def batches(*shape, count=4):
    return [torch.randn(shape) for _ in range(count)]


def quantized(model, inputs, mode, calibration=None, **options):
    """With every layer that gains quantised, unless a `max_error` is given."""
    options = {"max_error": None} | options
    return build(model, inputs, quantize=mode, calibration=calibration, **options)


@torch.no_grad()
def error_of(compiled, model, *inputs):
    return relative_error(compiled(*inputs), model(*inputs))


def layers_of(compiled):
    return {layer.module: layer for layer in compiled.report.quantization.layers}
