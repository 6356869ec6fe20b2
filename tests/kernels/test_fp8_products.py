"""Products of FP8 on tensor cores. A step's sum of these small whole numbers fits the bits that
they keep, so every form must be exact, however deep the whole sum is."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.harness import Parts, build, check
from support.quantized import case, check_exact
from support.tuning import assert_all_right
from torch import nn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def whole(shape, dtype, low=-6, high=6):
    return torch.randint(low, high + 1, shape).float().to(dtype)


def quantized(x, dtype):
    greatest = torch.finfo(dtype).max
    return (x * 4).clamp(-greatest, greatest).to(dtype)


class Layer(nn.Module):
    """A linear layer, or a convolution of a channels-last image."""

    def __init__(self, dtype, *shape, **options):
        super().__init__()
        self.options = options
        scale = 2.0 ** -round(math.log2(math.sqrt(math.prod(shape[1:]))))
        by_row = (shape[0], *[1] * len(shape[1:]))
        self.weight = nn.Buffer(whole(shape, dtype, -3, 3))
        self.scales = nn.Buffer(scale * 2.0 ** torch.randint(-1, 2, by_row))
        self.bias = nn.Buffer(torch.randint(-16, 16, shape[:1]) / 32)

    def forward(self, x):
        x, weight = x.float() * 0.25, self.weight.float() * self.scales
        if weight.dim() == 2:
            return F.linear(x, weight, self.bias)
        return F.conv2d(x.movedim(-1, 1), weight, self.bias, **self.options).movedim(1, -1)


def drawn(draw, filter, shape, **options):
    """A layer with a residual or not, that gives FP8 or wider floats."""
    left, right = (draw.choice([E4M3, E4M3, E5M2]) for _ in range(2))
    result = draw.choice([E4M3, E4M3, E5M2, torch.bfloat16, torch.float32])

    def forward(m, x, *skips):
        y = sum((skip.float() * 0.5 for skip in skips), m.layer(x))
        return quantized(y, result) if result.itemsize == 1 else y.to(result)

    model, x = Parts(forward, layer=Layer(right, *filter, **options)), whole(shape, left)
    return model, [x, whole(model(x).shape, result)] if draw.random() < 0.5 else [x]


def linear(seed):
    draw = random.Random(seed)
    depth, rows = draw.choice([50, 64, 208, 1000, 3072]), draw.choice([40, 64, 197])
    return drawn(draw, [draw.choice([50, 96, 272]), depth], [2, rows, depth])


def convolution(seed):
    draw = random.Random(seed)
    channels, window = [3, 64, 40, 144][seed % 4], draw.choice([1, 3, 3, 4])
    image = [draw.choice([1, 3]), draw.randint(7, 19), draw.randint(7, 19), channels]
    filter = [draw.choice([10, 48, 64]), channels, window, window]
    return drawn(draw, filter, image, stride=draw.choice([1, 2]), padding=draw.choice([0, 1]))


def large(seed):
    """Several waves of tiles."""
    draw = random.Random(seed)
    window, channels = [(1, 656), (3, 64), (3, 144)][seed % 3]
    filter = [[512, 128, 192, 272][seed % 4], channels, window, window]
    return drawn(draw, filter, [3, 53, 56, channels], padding=window // 2)


def cases(**counts):
    return [(globals()[name], seed) for name, n in counts.items() for seed in range(n)]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), cases(linear=3, convolution=4, large=4))
def test_seeded_layers(family, seed, tried):
    check_exact(*case(family, seed), "cuda", optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert "product" in {each["tactic"] for each in candidates}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [48, 1536])
def test_a_long_sum_keeps_its_low_bits(rows):
    torch.manual_seed(0)
    model = Layer(E4M3, 512, 8192)
    model.weight = whole((512, 8192), E4M3, 1, 3)
    check_exact(model, [whole((rows, 8192), E4M3, 3, 7)], "cuda")


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_a_layer_is_one_kernel(target):
    model = Parts(lambda m, x: quantized(m.layer(x).relu(), E4M3), layer=Layer(E5M2, 128, 256))
    (kernel,) = build(model, [whole((300, 256), E4M3)], target=target).report.kernels
    assert (kernel.tactic, kernel.arithmetic) == ("product", "e5m2")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.bfloat16, False), (torch.float16, True)])
def test_a_large_product_with_one_scale_is_offered_to_cublaslt(dtype, has_bias, tried):
    if torch.cuda.get_device_capability() < (8, 9) or os.environ.get("CUPOLA_LIMITS"):
        pytest.skip("needs the library's products of FP8")

    def product(x, weight, scales, *bias):
        return torch._scaled_mm(x, weight.T, scales[:1], scales[1:].clone(), *bias, out_dtype=dtype)

    inputs = [
        whole([4096, 2048], E4M3),
        whole([1040, 2048], E4M3, -1, 1),
        torch.tensor([0.5, 0.125]),
    ]
    check(
        product,
        inputs + [whole([1040], dtype)] * has_bias,
        "cuda",
        exact=True,
        optimization_level=2,
    )
    candidates = [each for each in tried() if each["tactic"] == "cublaslt_fp8"]
    assert candidates and not any("rejected" in each for each in candidates)
