"""Seeded runs of quantised layers that one kernel can take. As in `quantized`, they are exact."""

import random

import torch
from torch import nn

from support.harness import Parts
from support.quantized import GRIDS, Layer


def _in_turn(layers, draw, shape, *, residual):
    """From channels-last integers. Each input is quantised, and most often the result."""
    grids = [draw.choice(GRIDS) for _ in layers]
    result = draw.choice([*GRIDS, None])

    def forward(m, x):
        x = grids[0].dequantize(x).movedim(-1, 1)
        y = m.layers[0](x)
        for layer, grid in zip(m.layers[1:], grids[1:], strict=True):
            y = layer(grid(y.clamp(-1, 6)))
        y = (y + x if residual else y).movedim(1, -1)
        return result.quantize(y) if result else y

    return Parts(forward, layers=nn.ModuleList(layers)), [grids[0].draw(*shape)]


def depthwise_block(seed):
    """The seed's last two bits say whether it expands the channels, and if it projects them."""
    draw = random.Random(seed)
    expands, projects = seed & 1, seed & 2
    wide = draw.choice([16, 40, 96, 144])
    narrow = draw.choice([3, 16, 24, 64]) if expands else wide
    taps, stride, dilation = draw.choice([(3, 1, 1), (3, 1, 1), (3, 2, 1), (5, 1, 1), (3, 1, 3)])
    padding = taps // 2 * dilation
    filters = Layer(
        *(wide, 1, taps, taps), stride=stride, padding=padding, dilation=dilation, groups=wide
    )
    first = Layer(wide, 3, 3, 3, padding=1) if narrow == 3 else Layer(wide, narrow, 1, 1)
    columns = draw.choice([narrow, narrow, 24])
    layers = [first] * bool(expands) + [filters] + [Layer(columns, wide, 1, 1)] * bool(projects)
    residual = projects and stride == 1 and columns == narrow
    shape = [draw.choice([1, 2]), draw.randint(5, 12), draw.randint(5, 30), narrow]
    return _in_turn(layers, draw, shape, residual=residual)


def _with_coarse_scale(calculate):
    def coarse():
        scale, zero = calculate()
        return scale.log2().ceil().exp2(), zero

    return coarse


def mobile_network(*, exact=False):
    """The start of MobileNetV2, and its input, as PT2E quantises them.

    A GPU scales a sum and adds the bias in one rounding, and the CPU in two, so now and then they
    quantise a near tie differently. With `exact` the scales are powers of two, and they cannot.
    """
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchvision.models import mobilenet_v2

    model, x = mobilenet_v2().features[:5], torch.randn(2, 3, 48, 48)
    with torch.no_grad():
        for _ in range(20):
            model(x)  # For the batch norms' statistics.
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    program = torch.export.export(model.eval(), (x,), strict=True)  # The quantiser needs that.
    observed = prepare_pt2e(program.module(), quantizer)
    observed(x)
    for part in observed.modules():
        if exact and hasattr(part, "calculate_qparams"):
            part.calculate_qparams = _with_coarse_scale(part.calculate_qparams)
    return convert_pt2e(observed), x
