"""Tuning on a GPU. Its dump shows each candidate, so these test all tactics, not only winners."""

import json

import products
import pytest
import torch
from harness import assert_matches, build, check, place
from torch import nn, randn

import cupola

pytestmark = pytest.mark.gpu
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture
def tried(tmp_path, monkeypatch):
    """Gives the candidates that were timed or rejected since it was last called."""
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path / "dump"))

    def take():
        candidates = []
        for path in (tmp_path / "dump").glob("*.tuning.json"):
            candidates += json.loads(path.read_text())["candidates"]
            path.unlink()
        return candidates

    return take


def assert_all_right(candidates):
    """A library may refuse a problem, or drop a NaN. Nothing may be wrong, nor of ours fail."""
    assert candidates
    for candidate in candidates:
        if candidate["tactic"] in ("cublaslt", "cudnn"):
            assert candidate.get("rejected") != "wrong numbers", candidate
        else:
            assert "rejected" not in candidate, candidate


@pytest.mark.parametrize(
    ("family", "seed"),
    [(products.convolution, seed) for seed in range(9)]
    + [(family, seed) for family in (products.linear, products.batched) for seed in range(3)],
)
def test_every_candidate_for_a_product_is_right(family, seed, tried):
    model, inputs = products.case(family, seed)
    dtype = DTYPES[seed % 3]
    if dtype == torch.float32:  # Eager may ignore TF32 on small layers, so it sets no bound.
        model, inputs = model.cuda(), place(inputs, "cuda")
        compiled = build(model, inputs, precision="tf32", optimization_level=2)
        expected = model.double()(*place(inputs, "cuda", torch.float64))
        torch.testing.assert_close(
            compiled(*inputs), expected, check_dtype=False, rtol=2e-3, atol=2e-3
        )
    else:
        check(model, inputs, "cuda", dtype, optimization_level=2)
    assert_all_right(tried())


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


def test_a_tuned_engine_is_right_at_every_size_in_its_range(tried):
    model = nn.Sequential(nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 24, 1))
    model = model.eval().cuda().half()
    spec = cupola.Input(min_shape=(1, 16, 4, 9), opt_shape=(2, 16, 14, 9), max_shape=(8, 16, 40, 9))
    compiled = build(model, [spec], optimization_level=2)
    assert_all_right(tried())
    for shape in [(1, 16, 4, 9), (8, 16, 40, 9), (3, 16, 17, 9)]:
        assert_matches(compiled, model, [randn(shape).cuda().half()])
