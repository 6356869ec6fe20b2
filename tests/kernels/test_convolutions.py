"""Convolutions of volumes, with few columns, of concatenations and of upsampled images."""

import pytest
import torch
import torch.nn.functional as F
from support import convolutional
from support.convolutional import case, channels_last
from support.harness import assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

MICROSECONDS = 3  # Layers that take less keep to the forms for small products.


def tactics(model, inputs, target="sm_90"):
    compiled = build(model.half(), place(inputs, "cpu", torch.float16), target=target)
    return [kernel.tactic for kernel in compiled.report.kernels]


def tilings(candidates):
    return [tiling for each in candidates for tiling in each["config"].get("tilings", [])]


def needs_hopper():
    if not convolutional.has_tma():
        pytest.skip("needs TMA and wgmma")


def dense_block(m, x):
    features = [x]
    for layer in m.layers:
        features.append(F.leaky_relu(layer(torch.cat(features, 1))))
    return features[-1]


def dense_layers():
    return nn.ModuleList(nn.Conv2d(32 * (i + 1), 32, 3, padding=1) for i in range(2))


def doubled(layer):
    return channels_last(lambda m, x: m.layer(F.interpolate(x, scale_factor=2)), layer=layer)


def test_a_dense_block_copies_nothing():
    model = channels_last(dense_block, layers=dense_layers())
    assert tactics(model, [torch.empty(1, 256, 256, 32)]) == ["product"] * 2


def test_a_linear_layer_reads_the_parts_of_its_rows():
    model = nn.Sequential(nn.Linear(1280, 256))
    model.forward = lambda *parts: model[0](torch.cat(parts, -1))
    assert tactics(model, [torch.empty(2, 4096, 256), torch.empty(2, 4096, 1024)]) == ["product"]


def test_a_volume_keeps_its_epilogue():
    model = channels_last(lambda m, x: F.silu(m.layer(x)) + x, layer=nn.Conv3d(32, 32, 3, 1, 1))
    assert tactics(model, [torch.empty(1, 48, 48, 48, 32)]) == ["product"]


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_an_upsampled_image_is_never_stored(target):
    model = doubled(nn.Conv2d(128, 128, 3, padding=1))
    assert tactics(model, [torch.empty(1, 128, 128, 128)], target) == ["product"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "seed"),
    [(convolutional.narrow, seed) for seed in (0, 2, 3)]
    + [(convolutional.joined, seed) for seed in (0, 1)]
    + [(convolutional.upsampled, seed) for seed in (0, 3)],
)
def test_every_candidate_is_right(family, seed, tried):
    needs_hopper()
    dtype = torch.bfloat16 if seed % 3 == 2 else torch.float16
    check(*case(family, seed, MICROSECONDS), "cuda", dtype, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert {"halo", "persistent"} & {tiling["form"] for tiling in tilings(candidates)}


@pytest.mark.gpu
def test_tiles_may_end_within_a_panel(tried):
    needs_hopper()
    model = channels_last(lambda m, x, y: m.layer(x) + y, layer=nn.Conv3d(32, 80, 3, padding=1))
    inputs = [randn(1, 66, 16, 16, channels) for channels in (32, 80)]
    check(model, inputs, "cuda", torch.float16, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert {48, 80} & {each["columns"] for each in tilings(candidates) if each["form"] == "halo"}


@pytest.mark.gpu
def test_tf32_is_right(tried):
    model, inputs = case(convolutional.upsampled, 4, MICROSECONDS)
    model, inputs = model.cuda(), place(inputs, "cuda")
    compiled = build(model, inputs, precision="tf32", optimization_level=1)
    expected = model.double()(*place(inputs, "cuda", torch.float64))
    torch.testing.assert_close(compiled(*inputs), expected, check_dtype=False, rtol=3e-3, atol=3e-3)
    assert_all_right(tried())


@pytest.mark.gpu
def test_the_cp_async_form_takes_the_phases_too(tried):
    check(*case(convolutional.upsampled, 2, 1), "cuda", torch.float16, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert any("by_phase" in tiling for tiling in tilings(candidates))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "doubled", "volume"])
def test_sizes_may_be_dynamic_and_a_nan_stays_in_its_windows(kind):
    model, usual = {
        "dense": (channels_last(dense_block, layers=dense_layers()), (256, 256)),
        "doubled": (doubled(nn.Conv2d(32, 32, 3, padding=1)), (128, 256)),
        "volume": (channels_last(lambda m, x: m.f(x), f=nn.Conv3d(32, 32, 3, 1, 1)), (40, 40, 40)),
    }[kind]
    model, rank = model.cuda().half(), len(usual)
    sizes = {"min": (1, *[2] * rank), "opt": (2, *usual), "max": (3, *[300] * rank)}
    shapes = {f"{name}_shape": (*size, 32) for name, size in sizes.items()}
    compiled = build(model, [cupola.Input(**shapes, dtype=torch.float16)])
    for size in [(1, 2, 3, 2), (3, 37, 9, 20)]:
        assert_matches(compiled, model, [randn(*size[: rank + 1], 32, device="cuda").half()])

    x = randn(2, *[20] * rank, 32)
    x[(1, *[7] * rank, 5)] = torch.nan
    ours = compiled(x.cuda().half()).cpu()
    assert torch.equal(ours.isnan(), model.cpu().double()(x.double()).isnan())
