"""Two layers with a norm between them, as in a transformer."""

import random

import torch
import torch.nn.functional as F
from torch import nn, randn

from support.harness import Parts


def across_norm(depth, width, *, norm=nn.LayerNorm, gated=False, post=False, bias=True):
    """The first layer adds a residual. The model returns that sum, or with `post` its norm."""

    def forward(m, x, skip):
        summed = m.first(x) + skip
        normed = m.norm(summed)
        result = F.silu(m.gate(normed)) * m.second(normed) if gated else m.second(normed)
        return normed if post else summed, result

    layers = {name: nn.Linear(depth, width, bias) for name in ("second", "gate")[: 1 + gated]}
    model = Parts(forward, first=nn.Linear(256, depth, bias), norm=norm(depth, 1e-5), **layers)
    for name, vector in model.norm.named_parameters():
        nn.init.normal_(vector, name == "weight", 0.3)
    return model.requires_grad_(False)


def inputs_for(model, rows):
    return [randn(rows, 256), randn(rows, model.first.out_features)]


def random_case(seed, rows=(40, 130, 333)):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = across_norm(
        draw.choice([384, 768]),
        draw.choice([576, 1088]),
        norm=(nn.LayerNorm, nn.RMSNorm)[seed % 3 == 2],
        gated=seed % 2 == 1,
        post=seed % 4 == 0 and max(rows) < 512,
        bias=draw.random() < 0.7,
    )
    return model, inputs_for(model, draw.choice(rows))
