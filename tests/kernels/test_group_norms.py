"""Group and instance norms of channels-last images, alone and with the layer before them."""

import pytest
import torch
from support import convolutional
from support.convolutional import case, channels_last
from support.harness import assert_matches, build, check, place, relative_error
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def tactics(model, inputs, target):
    compiled = build(model.half(), place(inputs, "cpu", torch.float16), target=target)
    return [kernel.tactic for kernel in compiled.report.kernels]


def normed(groups, channels):
    return channels_last(lambda m, x: m.norm(x), norm=nn.GroupNorm(groups, channels))


def too_large_for_the_chip():
    """So many elements of 16 bits make a layer take the moments of its result."""
    return 55_000 * torch.cuda.get_device_properties(0).multi_processor_count


def test_a_cluster_reads_its_images_once():
    assert tactics(normed(32, 512), [torch.empty(32, 64, 64, 512)], "sm_90") == ["group_norm"]


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_a_large_image_is_read_twice(target):
    kernels = tactics(normed(32, 128), [torch.empty(1, 512, 512, 128)], target)
    assert kernels in (["group_norm"] * 2, ["group_norm"] * 3)


def test_a_norm_stores_the_concatenation_that_it_reads():
    assert set(tactics(*case(convolutional.norm, 2, 900_000), "sm_90")) == {"group_norm"}


def test_a_large_layer_takes_the_moments_of_its_result():
    layers = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU())
    model = channels_last(lambda m, x: m.layers(x), layers=layers)
    kernels = tactics(model, [torch.empty(1, 1024, 1024, 32)], "sm_90")
    assert kernels == ["product_and_norm", "group_norm", "product_and_norm"]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_is_right(seed, tried):
    model, inputs = case(convolutional.norm, seed, 6_000_000 if seed > 3 else 900_000)
    check(model, inputs, "cuda", DTYPES[seed % 3], optimization_level=2 if seed == 0 else 1)
    candidates = tried()
    assert_all_right(candidates)
    assert any(each["tactic"] == "group_norm" for each in candidates)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [1, 2])
def test_moments_from_a_layer_are_right(seed, tried):
    depth = 16 if convolutional.has_tma() else 8
    model, inputs = case(convolutional.layer_and_norm, seed, too_large_for_the_chip(), depth)
    check(model, inputs, "cuda", torch.float16, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert any(each["tactic"] == "product_and_norm" for each in candidates)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(640, 16, 16), (1, 400, 400)], ids=["on the chip", "twice"])
def test_a_large_mean_or_an_outlier_costs_no_digits(size):
    x = randn(*size, 64, device="cuda") + 1000
    x[0, 0, 0, :8] = 4000
    model = normed(8, 64).cuda()
    compiled = build(model, [x])
    assert {kernel.tactic for kernel in compiled.report.kernels} == {"group_norm"}
    # Rounding a mean of 1000 to float32 alone can cost 3e-5.
    assert relative_error(compiled(x), model.double()(x.double())) < 2e-4
    assert torch.equal(compiled(x), compiled(x))


@pytest.mark.gpu
def test_a_nan_or_an_infinity_spoils_its_own_group_alone():
    x = randn(2, 200, 200, 64)
    x[0, 5, 5, 3], x[1, -1, -1, 63] = torch.nan, torch.inf
    check(normed(8, 64), [x], "cuda", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("with_layer", [False, True])
def test_sizes_may_be_dynamic(with_layer):
    layers = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1)) if with_layer else nn.Sequential()
    model = channels_last(lambda m, x: m.layers(x), layers=layers.append(nn.GroupNorm(8, 64)))
    model, depth, side = model.cuda().half(), *((16, 512) if with_layer else (64, 200))
    sizes = {"min": (1, 2, 2), "opt": (2, side, side), "max": (5, 600, 600)}
    shapes = {f"{name}_shape": (*size, depth) for name, size in sizes.items()}
    compiled = build(model, [cupola.Input(**shapes, dtype=torch.float16)])
    assert "group_norm" in {kernel.tactic for kernel in compiled.report.kernels}
    for size in [(1, 2, 3), (5, 33, 17), (2, 150, 201)]:
        assert_matches(compiled, model, [randn(*size, depth, device="cuda").half()])
