"""torchvision's ops for detectors."""

import io
import math

import pytest
import torch
from support.harness import Function, assert_matches, build, check, place
from torch import nn, rand, randn
from torchvision import ops
from torchvision.ops import batched_nms

import cupola


def boxes(count, spread=10.0):
    corners = rand(count, 2) * spread
    return torch.cat([corners, corners + 1 + rand(count, 2) * 4], 1)


def post_process(boxes, scores, classes):
    sure = scores > 0.5
    kept = batched_nms(boxes[sure], scores[sure], classes[sure], 0.3)[:20]
    return boxes[sure][kept], classes[sure][kept], ops.nms(boxes, scores, 0.5)


def candidates(count, sure):
    scores = rand(count) / 2 + (torch.randperm(count) < sure) / 2
    return boxes(count), scores, torch.randint(3, (count,))


def test_a_threshold_and_suppression_are_one_engine(device):
    model, code = Function(post_process), batched_nms.__code__
    compiled = build(model, place(candidates(200, 50), device), verify=True)
    assert batched_nms.__code__ is code
    for sure in (0, 1, 2, 64, 65, 200):
        assert_matches(compiled, model, place(candidates(200, sure), device), exact=True)


def test_suppression_of_any_number_of_boxes(device):
    model = Function(lambda boxes, scores: ops.nms(boxes, scores, 0.25))
    sizes = [
        cupola.Input(
            min_shape=(1, *rest), opt_shape=(99, *rest), max_shape=(20_000, *rest), device=device
        )
        for rest in ([4], [])
    ]
    compiled = build(model, sizes)
    for count in (1, 63, 8192 + 700):  # On a GPU, the last is two slabs.
        given = boxes(count, math.sqrt(count) / 2), torch.randperm(count).float()
        assert_matches(compiled, model, place(given, device), exact=True)


def test_suppression_that_is_left_to_pytorch_saves(device):
    model, file = Function(post_process), io.BytesIO()
    given = place(candidates(30, 1), device)
    with pytest.warns(match="batched_nms"):
        cupola.save(build(model, given, fallback=True, torch_executed_ops=["aten.index"]), file)
    file.seek(0)
    assert_matches(cupola.load(file), model, given, exact=True)


def regions():
    odd = torch.tensor([[-30, -9, 50, 40], [3, 3, 3, 3], [8, 9, 2, 1], [40, 40, 50, 50]])
    corners = torch.cat([boxes(5, 20), odd])
    return torch.cat([torch.randint(2, (len(corners), 1)), corners], 1)


@pytest.mark.parametrize("channels", [3, 8])
def test_roi_align(channels, device):
    def function(x, regions):
        options = [(-1, False), (-1, True), (2, False), (1, True)]
        return [ops.roi_align(x, regions, (3, 2), 0.5, *each) for each in options]

    check(function, [randn(2, channels, 9, 12), regions()], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_roi_align_of_few_regions_in_a_large_image(dtype, device):
    def function(x, regions):
        return [ops.roi_align(x[:, 1:], regions, (3, 2), 1, samples) for samples in (-1, 2)]

    check(function, [randn(2, 6, 41, 30), regions()], device, dtype)


def test_roi_align_after_a_threshold_and_in_half_precision(device):
    def function(x, regions):
        return ops.roi_align(x, [regions[regions[:, 0] > 0, 1:]], 2, 0.5, 2)

    given = place([randn(1, 8, 9, 12), regions().round()], device)
    check(function, given, device)
    halves = place(given, device, torch.float16)
    result = build(Function(function), halves)(*halves)
    torch.testing.assert_close(result.float(), function(*given), rtol=2e-3, atol=2e-3)


def test_roi_align_reports_a_missing_image_and_survives_huge_regions():
    x, region = randn(2, 3, 5, 5), torch.tensor([[1.0, 0, 0, 4, 4]])
    compiled = build(Function(lambda x, region: ops.roi_align(x, region, 2)), [x, region])
    assert compiled(x, torch.tensor([[0, -1e18, -1e18, 1e18, 1e18]])).abs().max() < 1e-6
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(x, region * 2)


class Deformed(nn.Module):
    def __init__(self, groups, parts, has_mask, **window):
        super().__init__()
        self.offsets = nn.Conv2d(4, parts * 6 * 3, (3, 2), **window)
        self.layer = ops.DeformConv2d(4, 6, (3, 2), groups=groups, bias=has_mask, **window)
        self.has_mask = has_mask

    def forward(self, x):
        *offsets, mask = (self.offsets(x) * 4).chunk(3, 1)
        return self.layer(x, torch.cat(offsets, 1), mask.sigmoid() if self.has_mask else None)


@pytest.mark.parametrize(
    "model",
    [
        lambda: Deformed(1, 1, False, padding=1),
        lambda: Deformed(2, 4, True, stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
    ],
)
def test_deform_conv2d(model, device):
    check(model(), [randn(2, 4, 7, 8)], device, precision="fp32")


def test_deform_conv2d_with_offsets_that_are_not_finite(device):
    offsets = randn(1, 18, 4, 4)
    offsets[0, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    layer, inputs = ops.DeformConv2d(3, 2, 3), [randn(1, 3, 6, 6), offsets]
    expected, inputs = layer(*inputs), place(inputs, device)
    result = build(layer.to(device), inputs, precision="fp32")(*inputs)
    torch.testing.assert_close(result.cpu(), expected)
