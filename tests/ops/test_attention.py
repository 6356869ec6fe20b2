"""Attention, at sizes that leave partial tiles and with each option that its kernels handle."""

import math
from functools import partial

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import FLOATS, Function, assert_matches, build, check, place
from torch.export import Dim


@pytest.mark.parametrize("dtype", [*FLOATS, pytest.param(torch.float64, id="f64")])
def test_partial_tiles(device, dtype):
    check(attend, operands(37, 197, 40, width=72), device, dtype)


def test_tf32(device):
    check(attend, operands(64, 72, 160, width=36), device, precision="tf32")


@pytest.mark.parametrize(("depth", "width"), [(256, 256), (7, 3), (300, 264)])
def test_head_sizes(device, depth, width):
    check(attend, operands(20, 70, depth, width=width), device, torch.float16)


def test_causal_grouped_heads_on_a_large_grid(device):
    inputs = operands(530, 500, 64, batch=3, heads=12, groups=4)
    check(partial(attend, is_causal=True, enable_gqa=True), inputs, device, torch.float16)


def test_one_query_with_a_negative_scale(device):
    check(partial(attend, scale=-0.2), operands(1, 1500, 128), device, torch.bfloat16)


@pytest.mark.parametrize("skip", [0, 1], ids=["aligned", "misaligned"])
def test_views_of_one_projection(device, skip):
    def model(packed):
        return attend(*packed[..., skip:].unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4))

    check(model, [torch.randn(2, 50, skip + 3 * 4 * 32)], device, torch.float16)


def test_padding_mask(device):
    """The sequence with no key gives zeros, and one has none until its last tile."""
    keep = torch.arange(300) >= torch.tensor([0, 290, 300])[:, None]
    inputs = (*operands(45, 300, 64, batch=3), keep[:, None, None])
    check(attend, inputs, device, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
def test_additive_mask(device, dtype):
    """A row of the lowest value attends evenly, and a row of -inf to nothing."""
    mask = torch.randn(3, 33, 90).to(dtype)
    mask[:, :, 80:] = mask[:, 0] = torch.finfo(dtype).min
    mask[:, 1] = -math.inf
    check(attend, (*operands(33, 90, 64), mask), device, dtype)


def test_nan_spreads_as_in_eager(device):
    query, key, value = operands(20, 150, 32)
    query[0, 0, 3, 5] = key[0, 1, 140, 0] = value[1, 2, 70, 9] = math.nan
    check(attend, (query, key, value), device, torch.float16)


def test_scores_far_beyond_the_range_of_exp(device):
    query, key, value = operands(20, 150, 32)
    inputs = (query.sign() * 2**14, (key * 8).round() * 2**10, value)
    check(partial(attend, scale=0.25), inputs, device, torch.bfloat16)


def test_no_keys(device):
    check(attend, operands(5, 0, 16), device, torch.float16)


def test_no_depth_attends_evenly(device):
    check(attend, operands(5, 7, 0, width=4), device)


def test_dynamic_lengths_and_repeatable_bits(device):
    def inputs(batch, queries, keys):
        mask = torch.rand(batch, 1, queries, keys) < 0.8
        return place((*operands(queries, keys, 64, batch=batch), mask), device, torch.float16)

    b, t, s = (Dim(name, min=1, max=1024) for name in "bts")
    shapes = (({0: b, 2: t}, {0: b, 2: s}, {0: b, 2: s}, {0: b, 2: t, 3: s}),)
    model = Function(attend)
    compiled = check(model, inputs(2, 40, 100), device, dynamic_shapes=shapes)
    for sizes in [(1, 1, 1), (3, 17, 128), (2, 129, 700)]:
        arguments = inputs(*sizes)
        assert_matches(compiled, model, arguments)
        assert torch.equal(compiled(*arguments), compiled(*arguments))


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("sm_75", "bf16"),
        ("sm_80", "bf16"),
        ("sm_89", "tf32"),
        ("sm_90", "fp16"),
        ("sm_120", "fp32"),
    ],
)
def test_compiles_to_one_kernel(target, precision):
    """Heads that are transposed and a mask that is broadcast are read where they lie."""
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    inputs = place((*operands(100, 100, 128), torch.randn(100, 100)), "cpu", dtype)
    model = Function(lambda *args: attend(*args).transpose(1, 2).flatten(2))
    compiled = build(model, inputs, target=target, precision=precision)
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["attention"]
