"""Layers in FP8 and with weights of four bits, which float32 computes exactly."""

import torch
import torch.nn.functional as F
from torch import nn

from support import modelopt


def coarse(*shape):
    """Sums of their products are exact, even on tensor cores."""
    return torch.randint(-6, 7, shape) / 4


class Fp8Layer(nn.Module):
    """As ModelOpt writes one. Its scales are powers of two."""

    def __init__(self, *shape, **options):
        super().__init__()
        self.options = options
        self.weight, self.bias = nn.Parameter(coarse(*shape)), nn.Parameter(coarse(shape[0]))
        self.amax = nn.Buffer(torch.tensor(448 / 16))
        self.amaxes = nn.Buffer(448 / 2.0 ** torch.randint(2, 6, [shape[0], *[1] * len(shape[1:])]))

    def forward(self, x):
        x, weight = modelopt.fp8(x, self.amax), modelopt.fp8(self.weight, self.amaxes)
        return (F.linear if weight.dim() == 2 else F.conv2d)(x, weight, self.bias, **self.options)


class FourBits(nn.Module):
    """As torchao and compressed-tensors write them."""

    def __init__(self, outputs, depth, group, dtype=torch.int8):
        super().__init__()
        low = -8 if dtype.is_signed else 0
        self.values = nn.Buffer(torch.randint(low, low + 16, (outputs, depth), dtype=dtype))
        groups = outputs, depth // group, 1
        self.zeros = nn.Buffer(torch.randint(low, low + 16, groups, dtype=dtype))
        self.scales = nn.Buffer(2.0 ** torch.randint(-5, -2, groups))

    def weight(self):
        values = self.values.view(*self.scales.shape[:2], -1).to(self.scales.dtype)
        return ((values - self.zeros.to(values.dtype)) * self.scales).flatten(1)

    def forward(self, x):
        return F.linear(x, self.weight())
