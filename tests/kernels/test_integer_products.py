"""Products of eight-bit integers, which every back end and every candidate must get exactly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import quantized
from support.harness import Parts, build
from support.quantized import SIGNED, Layer, assert_exact, case, check_exact
from support.tuning import assert_all_right
from torch import randn

import cupola


def cases(**counts):
    return [(getattr(quantized, name), seed) for name, n in counts.items() for seed in range(n)]


def tactics(model, inputs, target):
    return [kernel.tactic for kernel in build(model, inputs, target=target).report.kernels]


@pytest.mark.parametrize(
    ("family", "seed"), cases(linear=4, convolution=8, depthwise=2, deep=2, stem=4, integers=2)
)
def test_seeded_layers(family, seed, device):
    check_exact(*case(family, seed), device)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), cases(linear=1, convolution=1, deep=1, integers=1))
def test_every_candidate_is_right(family, seed, tried):
    check_exact(*case(family, seed), "cuda", optimization_level=2)
    candidates = tried()
    assert_all_right(candidates)
    assert "product" in {each["tactic"] for each in candidates}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_several_waves_of_tiles(seed, tried):
    check_exact(*case(quantized.large, seed), "cuda", optimization_level=1)
    assert_all_right(tried())


RUNS = [(quantized.projected, "summed_products"), (quantized.relayed, "relayed_products")]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("family", "tactic"), RUNS)
def test_two_layers_in_a_kernel(family, tactic, seed, tried):
    check_exact(*case(family, seed), "cuda", optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    if torch.cuda.get_device_capability() == (9, 0) and "CUPOLA_LIMITS" not in os.environ:
        assert tactic in {each["tactic"] for each in candidates}


@pytest.mark.parametrize(("family", "tactic"), RUNS)
def test_hopper_takes_two_large_layers_at_once(family, tactic):
    assert tactics(*case(family, 0), "sm_90") == [tactic]


@pytest.mark.gpu
def test_on_a_stand_in_for_sm_75():
    chosen = [
        "integer_products.py::test_a_network_is_right_at_every_size[cuda]",
        "integer_products.py::test_every_candidate_is_right[linear-0]",
        "integer_products.py::test_every_candidate_is_right[convolution-0]",
        "integer_depthwise.py::test_a_block_is_right_at_every_size",
        "integer_attention.py::test_every_candidate_is_right[4]",
        "quantized_chains.py::test_several_rounds_of_tiles[in_int8-4]",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *(f"tests/kernels/test_{each}" for each in chosen)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUPOLA_LIMITS": "sm_75"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"{len(chosen)} passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("target", ["sm_75", "sm_89", "sm_90"])
def test_a_network_is_a_kernel_for_each_layer(target):
    report = build(quantized.Network().eval(), [randn(2, 3, 64, 64)], target=target).report
    first, *middle, last = report.kernels
    assert (first.tactic, last.tactic) == ("pooled_stem", "depthwise")
    assert {kernel.tactic for kernel in middle} <= {"product", "sibling_products"}
    assert {kernel.arithmetic for kernel in report.kernels} == {"i8"}


def test_without_clusters_a_second_kernel_adds_up_a_split_depth():
    assert tactics(*case(quantized.deep, 0), "sm_89")[-2:] == ["split_product", "generated"]


def test_a_network_is_right_at_every_size(device):
    model = quantized.Network().eval()
    spec = cupola.Input(min_shape=(1, 3, 9, 9), opt_shape=(2, 3, 64, 64), max_shape=(3, 3, 70, 70))
    compiled = build(model.to(device), [spec])
    for shape in [(1, 3, 9, 70), (3, 3, 37, 18)]:
        assert_exact(compiled, model.cpu(), [randn(shape)], device)


def test_the_ends_of_both_ranges(device):
    model = Parts(lambda m, x: m.layer(quantized.UNSIGNED(x)), layer=Layer(32, 256))
    model.layer.weight[::2], model.layer.weight[1::2] = -128, 127
    check_exact(model, [torch.full((40, 256), 100.0)], device)


def test_no_rows(device):
    model = Parts(lambda m, x: SIGNED(m.layer(SIGNED(x))), layer=Layer(32, 64))
    spec = cupola.Input(min_shape=(0, 64), opt_shape=(64, 64), max_shape=(99, 64))
    compiled = build(model.to(device), [spec])
    for rows in (0, 99):
        assert_exact(compiled, model.cpu(), [randn(rows, 64)], device)
