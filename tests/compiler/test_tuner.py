"""Tuning on a GPU. Its dump shows each candidate, so these test all tactics, not only winners."""

import json

import pytest
import torch
from support import products
from support.harness import Parts, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

pytestmark = pytest.mark.gpu


def test_every_candidate_for_reductions_and_attention_is_right(tried):
    def model(x, image, qkv):
        return (
            x.softmax(-1),
            x.sum(0),
            nn.functional.max_pool2d(image, 3, 2, 1),
            nn.functional.scaled_dot_product_attention(*qkv, is_causal=True),
        )

    inputs = [randn(300, 1000), randn(2, 24, 17, 17), randn(3, 2, 4, 100, 64)]
    check(model, inputs, "cuda", torch.float16, optimization_level=3)
    assert_all_right(tried())


def test_a_second_build_times_nothing_and_is_the_same(tried):
    model, inputs = products.case(products.linear, 0)
    first = check(model, inputs, "cuda", torch.float16, optimization_level=3)
    assert {"product", "cublaslt"} <= {candidate["tactic"] for candidate in tried()}

    second = check(model, inputs, "cuda", torch.float16, optimization_level=3)
    assert not tried()
    assert second.report.kernels == first.report.kernels

    # Without the GPU, too, given its cache.
    on_host = place(inputs, "cpu", torch.float16)
    elsewhere = build(
        model.cpu(), on_host, optimization_level=3, target=first.report.target.architecture
    )
    assert elsewhere.report.kernels == first.report.kernels


def test_levels_nest_and_the_lowest_times_nothing(tried):
    model, inputs = products.case(products.linear, 0)
    configs = []
    for level in range(3):
        check(model, inputs, "cuda", torch.float16, optimization_level=level)
        configs.append({json.dumps(candidate["config"]) for candidate in tried()})
    assert set() == configs[0] < configs[1] < configs[2]


def test_a_layer_with_a_small_share_of_the_time_gets_few_candidates(tried):
    def timed(model, *inputs):
        build(model.cuda().half(), place(inputs, "cuda", torch.float16), optimization_level=2)
        return sum(each["tactic"] == "product" and each["estimate"] < 50 for each in tried())

    small, x = nn.Linear(256, 256), randn(64, 256)
    both = Parts(lambda m, x, y: (m.small(x), y @ y), small=small)
    assert timed(both, x, torch.empty(8192, 8192, device="cuda")) == 2
    assert timed(small, x) == 6


def test_a_tuned_engine_is_right_at_every_size_in_its_range(tried):
    model = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 24, 1))
    model = model.eval().cuda().half()
    spec = cupola.Input(min_shape=(1, 16, 4, 9), opt_shape=(2, 16, 14, 9), max_shape=(8, 16, 40, 9))
    compiled = build(model, [spec], optimization_level=2)
    assert_all_right(tried())
    for shape in [(1, 16, 4, 9), (8, 16, 40, 9), (3, 16, 17, 9)]:
        assert_matches(compiled, model, [randn(shape).cuda().half()])
