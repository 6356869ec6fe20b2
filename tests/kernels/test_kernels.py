"""Every kind of kernel compiles for every kind of GPU. That needs NVRTC, but no GPU."""

import pytest
import torch
import torch.nn.functional as F
from support import op_tables, products
from support.harness import Function, build, check, place
from torch import nn, randn
from torchvision.ops import nms, roi_align

import cupola

TARGETS = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 64)
        self.stem = nn.Conv2d(3, 32, 3, 2, 1)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.deep = nn.Linear(2048, 64)

    def forward(self, ids, image, rows, x):
        tokens = F.layer_norm(self.embedding(ids), (64,))
        heads = tokens.unflatten(-1, (2, 32)).transpose(1, 2)
        features = F.max_pool2d(self.depthwise(self.stem(image).relu()), 2)
        return (
            F.scaled_dot_product_attention(heads, heads, heads, ids[:, None, None] > 0),
            features.mean((2, 3)),
            F.gelu(self.deep(rows)),
            rows.flatten().amax(),
            torch.cat([x.softmax(-1), F.pad(x, (1, 2))], -1),
            sum(op_tables.unary(x).values()) + x.fmod(0.3) + x.abs() ** x,
            (~ids // 3 % 5 ^ ids | 1).to(torch.int8),
        )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_kind_of_kernel_compiles(dtype, target):
    inputs = [torch.randint(50, (2, 40)), randn(1, 3, 64, 64), randn(64, 2048), randn(8, 24)]
    model, inputs = Everything().eval().to(dtype), place(inputs, "cpu", dtype)
    compiled = build(model, inputs, target=target, precision="tf32")
    tactics = {kernel.tactic for kernel in compiled.report.kernels}
    assert {"generated", "attention"} <= tactics
    product = "split_product" if target in ("sm_75", "sm_80", "sm_89") else "product"
    has_atom = target != "sm_75" or dtype == torch.float16
    assert ({product, "inverted_residual"} <= tactics) == has_atom


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_kernels_for_unbounded_sizes_and_float64_compile(target):
    def function(x, y):
        return (x @ x.mT).softmax(-1), F.scaled_dot_product_attention(y, y, y).sum(2)

    shapes = {"args": ({1: torch.export.Dim("rows")}, {2: torch.export.Dim("tokens")})}
    inputs = [randn(2, 100, 64).half(), randn(1, 2, 9, 16).double()]
    compiled = build(Function(function), inputs, target=target, dynamic_shapes=shapes)
    assert "attention" in {kernel.tactic for kernel in compiled.report.kernels}


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_kernels_for_detectors_compile(target):
    def function(x, boxes, scores):
        return [
            roi_align(x.to(dtype), [boxes[nms(boxes, scores, 0.5)].to(dtype)], 2, 1, samples)
            for dtype, samples in ((torch.float16, 2), (torch.float64, -1))
        ]

    compiled = build(
        Function(function), [randn(1, 8, 9, 9), randn(99, 4), randn(99)], target=target
    )
    assert {"nms", "roi_align"} <= {kernel.tactic for kernel in compiled.report.kernels}


@pytest.mark.parametrize("seed", range(100, 106))
@pytest.mark.parametrize("family", [products.convolution, products.linear, products.batched])
def test_products_of_awkward_sizes(family, seed, device):
    check(*products.case(family, seed), device, torch.float16)


@pytest.mark.parametrize(("channels", "window"), [(1, 1), (1, 3), (8, 1)])
def test_a_depthwise_filter_that_needs_no_packing(channels, window, device):
    model = nn.Conv2d(channels, channels, window, groups=channels)
    compiled = build(model, [randn(1, channels, 6, 6)], target="sm_80")
    assert compiled.report.kernels[0].ops[:2] == ("convolution", "add")
    check(model, [randn(1, channels, 6, 6)], device, precision="fp32")


def test_an_unknown_gpu_is_refused_with_the_known_ones():
    with pytest.raises(cupola.Error, match="sm_75"):
        build(nn.ReLU(), [randn(3)], target="sm_99")
