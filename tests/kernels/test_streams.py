"""Products at large sizes: the persistent form, and the pipelined tilings of cp.async.

On a Hopper GPU, CUPOLA_LIMITS=sm_89 has these tests run the latter.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from support import products, streams
from support.harness import assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
CASES = [
    *((streams.matmul, seed) for seed in range(4)),
    *((streams.convolution, seed) for seed in (0, 1, 4, 5)),
    *((streams.thin_convolution, seed) for seed in (1, 2)),
    *((streams.shortcut, seed) for seed in (1, 2)),
    *((streams.relay, seed) for seed in (0, 1)),
    *((streams.busy_epilogue, seed) for seed in (0, 5)),
]


@pytest.fixture
def sources(tried, tmp_path):
    """Gives the text of all the kernels that have been compiled."""
    return lambda: "".join(path.read_text() for path in (tmp_path / "dump").glob("*.cu"))


def is_hopper():
    limits = os.environ.get("CUPOLA_LIMITS") or "sm_90"
    return torch.cuda.get_device_capability() == (9, 0) and limits == "sm_90"


def compile_for(target, family, seed):
    model, inputs = products.case(family, seed)
    dtype = DTYPES[seed % 3]
    model, inputs = model.eval().to(dtype), place(inputs, "cpu", dtype)
    return [k.tactic for k in build(model, inputs, target=target, precision="tf32").report.kernels]


def check_case(family, seed, **options):
    dtype = DTYPES[seed % 3]
    precision = "tf32" if dtype == torch.float32 else None
    return check(*products.case(family, seed), "cuda", dtype, precision=precision, **options)


def right_tilings(candidates):
    assert_all_right(candidates)
    return [t for candidate in candidates for t in candidate["config"].get("tilings", [])]


@pytest.mark.parametrize(
    ("family", "seed", "tactic"),
    [
        (streams.matmul, 3, "product"),
        (streams.busy_epilogue, 5, "product"),
        (streams.convolution, 5, "product"),
        (streams.shortcut, 1, "summed_products"),
        (streams.relay, 1, "relayed_products"),
    ],
)
def test_a_large_layer_is_one_persistent_kernel(family, seed, tactic, sources):
    assert compile_for("sm_90", family, seed) == [tactic]
    assert "persistent::Block" in sources()


@pytest.mark.parametrize("target", ["sm_89"])
def test_a_deep_layer_is_pipelined_without_tma(target, sources):
    """It has a residual. With no work around it, the estimates would leave it to the library."""
    assert compile_for(target, streams.matmul, 11) == ["product"]
    assert "kPipelined = true" in sources()


def test_a_product_that_something_else_reads_is_not_summed():
    def run(layers, x, y):
        first = layers[0](x)
        return F.relu(first + layers[1](y)), first

    model = streams.Layer(run, nn.Linear(64, 256), nn.Linear(64, 256)).half()
    compiled = build(
        model, place([randn(20000, 64), randn(20000, 64)], "cpu", torch.float16), target="sm_90"
    )
    assert "summed_products" not in [kernel.tactic for kernel in compiled.report.kernels]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "seed"), CASES)
def test_every_candidate_is_right(family, seed, tried):
    check_case(family, seed, optimization_level=2)
    assert any(tiling["form"] == "persistent" for tiling in right_tilings(tried())) == is_hopper()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1, 3, 6])
def test_tiles_that_take_narrow_panels_are_right(seed, tried):
    check_case(streams.one_wave, seed, optimization_level=2)
    assert any(tiling.get("narrow_panels") for tiling in right_tilings(tried())) == is_hopper()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1])
def test_wide_tiles_of_a_filter_in_short_steps_are_right(seed, tried):
    check_case(streams.deep_convolution, seed, optimization_level=3)
    steps = {each["step_bytes"] for each in right_tilings(tried()) if each["form"] == "tma"}
    assert bool(steps & {32, 64}) == is_hopper()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "seed"), [(streams.matmul, 3), (streams.thin_convolution, 0), (streams.relay, 1)]
)
def test_the_first_choice_is_right(family, seed, sources):
    check_case(family, seed)
    assert ("persistent::Block" in sources()) == is_hopper()


def residual_blocks():
    """With a stride, a bare product and two sums in place, for a range of sizes."""

    def run(layers, x):
        x = layers[0](x.movedim(-1, 1))
        for first, second in (layers[1:3], layers[3:5]):
            x = x + second(F.gelu(first(x)))
        return x.movedim(1, -1)

    blocks = (nn.Conv2d(64, 64, window, padding="same") for window in (3, 1, 3, 3))
    model = streams.Layer(run, nn.Conv2d(64, 64, 3, 2, 1, bias=False), *blocks)
    spec = cupola.Input(
        min_shape=(1, 5, 5, 64), opt_shape=(48, 80, 80, 64), max_shape=(50, 90, 90, 64)
    )
    return model.eval().half(), spec


def test_dynamic_sizes_keep_the_persistent_form(sources):
    model, spec = residual_blocks()
    assert {k.tactic for k in build(model, [spec], target="sm_90").report.kernels} == {"product"}
    assert "persistent::Taps" in sources()
    assert "gemm/cp_async.cuh" not in sources()


@pytest.mark.gpu
def test_residual_blocks_are_right_at_every_size():
    model, spec = residual_blocks()
    compiled = build(model.cuda(), [spec])
    for shape in [(1, 5, 5), (3, 90, 7), (2, 18, 61), (26, 77, 70)]:
        assert_matches(compiled, model, [randn(*shape, 64).cuda().half()])
