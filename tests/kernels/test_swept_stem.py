"""A first layer and its max pool on many images, which Hopper sweeps in strips."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import products, quantized
from support.harness import Parts, assert_matches, build, check
from support.tuning import assert_all_right
from torch import nn, randn

import cupola


def pooled(*layers):
    return Parts(lambda m, x: m.layers(x).movedim(1, -1), layers=nn.Sequential(*layers))


def drawn(seed):
    """With no ReLU, padding would show if it counted as zero."""
    draw = random.Random(seed)
    channels, window, stride = [(3, 7, 2), (1, 3, 2), (4, (5, 8), 2), (6, (3, 4), 1)][seed % 4]
    columns = draw.choice([40, 64, 96])
    layer = nn.Conv2d(channels, columns, window, stride, draw.choice([0, 1, 3]))
    window, padding = [(3, 1), (2, 0), ((3, 4), 0), (2, 1), (3, 0)][seed % 5]
    pool = nn.MaxPool2d(window, 2, padding, ceil_mode=seed % 3 == 1)
    x = randn(40, channels, draw.randint(90, 130), draw.choice([75, 224, 301]))
    return pooled(layer, products.activation(draw, columns), pool), [x]


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0) and not os.environ.get("CUPOLA_LIMITS")


@pytest.mark.parametrize(("images", "is_swept"), [(1, False), (64, True)])
def test_only_many_images_are_swept(images, is_swept, tried, tmp_path):
    x = torch.empty(images, 3, 224, 224, dtype=torch.half)
    (kernel,) = build(products.first_layers().half(), [x], target="sm_90").report.kernels
    assert kernel.tactic == "pooled_stem"
    sources = "".join(path.read_text() for path in (tmp_path / "dump").glob("*.cu"))
    assert ("swept_stem::Block" in sources) == is_swept


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_is_right(seed, tried):
    dtype = [torch.float16, torch.bfloat16][seed % 2]
    check(*products.case(drawn, seed), "cuda", dtype, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert not is_hopper() or any("swept_stem" in str(each["config"]) for each in candidates)


@pytest.mark.gpu
def test_at_every_size():
    model = products.first_layers().cuda().half()
    spec = cupola.Input(
        min_shape=(1, 3, 9, 9),
        opt_shape=(64, 3, 224, 224),
        max_shape=(64, 3, 300, 300),
        dtype=torch.half,
    )
    compiled = build(model, [spec])
    for shape in [(1, 3, 9, 300), (3, 3, 297, 18), (2, 3, 224, 224)]:
        assert_matches(compiled, model, [randn(shape, device="cuda").half()])


@pytest.mark.gpu
def test_a_nan_reaches_only_the_windows_that_hold_it():
    x = randn(64, 3, 224, 224).half()
    for image in range(8):
        x[image, image % 3, 100 + image, 50 + image] = torch.nan
    reached = F.max_pool2d(F.max_pool2d(x.isnan().any(1).float(), 7, 2, 3), 3, 2, 1) > 0
    result = build(products.first_layers().cuda().half(), [x.cuda()])(x.cuda())
    assert torch.equal(result.isnan().cpu(), reached[..., None].expand_as(result))


@pytest.mark.gpu
def test_its_result_may_be_quantised():
    model = Parts(
        lambda m, x: quantized.UNSIGNED.quantize(m.stem(x).float()), stem=products.first_layers()
    )
    model, x = model.cuda().half(), randn(64, 3, 160, 160, device="cuda").half()
    compiled = build(model, [x])
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["pooled_stem"]
    torch.testing.assert_close(compiled(x).int(), model(x).int(), rtol=0, atol=1)
