"""Chains in INT8 and FP8. Their sums are exact, so every candidate must give eager's very bits."""

import random

import pytest
from support.harness import Parts, build
from support.narrow_layers import Fp8Layer, coarse
from support.quantized import GRIDS, Layer, case, check_exact
from support.tuning import assert_all_right


def sizes(draw):
    depth, hidden = draw.choice([24, 64, 96, 208]), draw.choice([40, 128, 200, 520])
    return depth, hidden, draw.choice([depth, depth, 10, 160])


def activated(y, hidden):
    """A layer twice as wide has halves that gate each other."""
    y = y.clamp(-1, 1.5)
    return y if y.shape[-1] == hidden else y[..., :hidden].clamp(0, 1).round() * y[..., hidden:]


def in_int8(seed, rows=150):
    draw = random.Random(seed)
    depth, hidden, columns = sizes(draw)
    given, between, result = draw.choice(GRIDS), draw.choice(GRIDS), draw.choice([*GRIDS, None])

    def forward(m, x):
        x = given.dequantize(x)
        y = m.second(between(activated(m.first(x), hidden)))
        y = y + x if columns == depth else y
        return result.quantize(y) if result else y

    first, second = Layer(hidden * (1 + (seed % 3 == 2)), depth), Layer(columns, hidden)
    return Parts(forward, first=first, second=second), [given.draw(2, rows, depth)]


def in_fp8(seed, rows=150):
    depth, hidden, columns = sizes(random.Random(seed))

    def forward(m, x):
        y = m.second(activated(m.first(x), hidden))
        return y + x if columns == depth else y

    first, second = Fp8Layer(hidden * (1 + (seed % 3 == 2)), depth), Fp8Layer(columns, hidden)
    return Parts(forward, first=first, second=second), [coarse(2, rows, depth)]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), [(in_int8, 2), (in_fp8, 0)])
def test_every_candidate_is_right(family, seed, tried):
    check_exact(*case(family, seed), "cuda", optimization_level=2)
    candidates = tried()
    assert_all_right(candidates)
    assert "chain" in {each["tactic"] for each in candidates}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "seed"), [(in_int8, 0), (in_int8, 1), (in_int8, 4), (in_fp8, 4), (in_fp8, 5)]
)
def test_several_rounds_of_tiles(family, seed):
    compiled = check_exact(*family(seed, rows=15_000), "cuda")
    assert compiled.report.kernels[-1].tactic == "chain"


@pytest.mark.parametrize(
    ("family", "target"), [(in_int8, "sm_75"), (in_int8, "sm_90"), (in_fp8, "sm_89")]
)
def test_many_rows_get_a_chain(family, target):
    compiled = build(*family(1, rows=20_000), target=target)
    assert [kernel.tactic for kernel in compiled.report.kernels if kernel.arithmetic] == ["chain"]
