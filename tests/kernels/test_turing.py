"""sm_75, whose tensor cores take float16, and whose copies pass through registers.

A newer GPU stands in for it, in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import products
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import build, check
from support.narrow_layers import Fp8Layer, coarse
from support.quantized import assert_exact
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

STANDS_IN = os.environ.get("CUPOLA_LIMITS") == "sm_75"


def chain():
    """Its weights do not fit shared memory, and so stream through it."""
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
    return model, [randn(20_000, 64)]


def inverted_residual():
    layers = [nn.Conv2d(24, 144, 1), nn.ReLU6(), nn.Conv2d(144, 144, 3, padding=1, groups=144)]
    return products.Block(*layers, nn.ReLU6(), nn.Conv2d(144, 24, 1)), [randn(1, 56, 56, 24)]


CASES = {
    "product": lambda: products.case(products.convolution, 3),
    "split_product": lambda: products.case(products.deep, 0),
    "normed_product": lambda: products.case(products.normed, 1),
    "inverted_residual": inverted_residual,
    "pooled_stem": lambda: products.case(products.pooled_stem, 3),
    "chain": chain,
    "attention": lambda: (attend, operands(200, 700, 80)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_only_float16_gets_a_chain(dtype):
    model, [x] = chain()
    compiled = build(model.to(dtype), [x.to(dtype)], target="sm_75", precision="tf32")
    tactics = [kernel.tactic for kernel in compiled.report.kernels]
    assert (tactics == ["chain"]) == (dtype == torch.float16)


@pytest.mark.gpu
@pytest.mark.skipif(not STANDS_IN, reason="needs CUPOLA_LIMITS=sm_75")
@pytest.mark.parametrize("tactic", CASES)
def test_every_candidate_is_right(tactic, tried):
    check(*CASES[tactic](), "cuda", torch.float16, optimization_level=2)
    candidates = tried()
    assert_all_right(candidates)
    assert tactic in {candidate["tactic"] for candidate in candidates}


@pytest.mark.gpu
@pytest.mark.skipif(not STANDS_IN, reason="needs CUPOLA_LIMITS=sm_75")
def test_a_file_of_fp8_is_planned_again(tmp_path):
    model, x = Fp8Layer(264, 160), coarse(2000, 160)
    x[3, 5] = torch.nan
    cupola.save(build(model, [x], target="sm_89"), tmp_path / "model.cupola")
    with pytest.warns(UserWarning, match="has no FP8"):
        loaded = cupola.load(tmp_path / "model.cupola")
    assert_exact(loaded, model, [x], "cuda")
    assert loaded.report.kernels[-1].tactic == "product"


@pytest.mark.gpu
@pytest.mark.skipif(STANDS_IN, reason="this process is the stand-in")
def test_on_a_stand_in():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", __file__],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUPOLA_LIMITS": "sm_75"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"{len(CASES) + 1} passed" in done.stdout, done.stdout + done.stderr
