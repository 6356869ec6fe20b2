"""Attention whose heads are wider than 256, or are not whole runs of 16 bytes."""

import math
import os
import random
from functools import partial

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import Function, assert_matches, build, check, place, relative_error
from support.tuning import assert_all_right
from torch.export import Dim

with_libraries = pytest.mark.skipif(
    bool(os.environ.get("CUPOLA_LIMITS")), reason="a stand-in uses no library"
)


def tactics(compiled):
    return {kernel.tactic for kernel in compiled.report.kernels}


def random_case(seed):
    """Each kind of mask comes up in turn."""
    draw = random.Random(seed)
    depth = draw.choice([[512], [264, 320, 384], [300, 333], [640, 1024]][seed % 4])
    width = draw.choice([depth, depth, draw.randint(1, 600)])
    queries, keys = draw.randint(65, 300), draw.randint(65, 400)
    groups, batch = draw.randint(1, 2), draw.randint(1, 2)
    heads = groups * draw.randint(1, 2)
    inputs = operands(queries, keys, depth, width=width, batch=batch, heads=heads, groups=groups)
    masks = [[], [torch.rand(batch, 1, queries, keys) < 0.7], [torch.randn(heads, queries, keys)]]
    model = partial(attend, is_causal=seed == 3, enable_gqa=True)
    return model, (*inputs, *masks[seed % 3])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_is_right(seed, tried):
    dtype = [torch.float16, torch.bfloat16, torch.float16, torch.float16, torch.float32][seed]
    check(*random_case(seed), "cuda", dtype, optimization_level=2)
    assert_all_right([each for each in tried() if each["tactic"].startswith("attention")])


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "width"), [(36, 36), (50, 27)])
def test_odd_heads_are_padded_for_the_tensor_cores(depth, width, tried):
    inputs = operands(300, 333, depth, width=width, batch=4, heads=8)
    check(attend, inputs, "cuda", torch.float16, optimization_level=2)
    candidates = [candidate for candidate in tried() if candidate["tactic"] == "attention"]
    assert_all_right(candidates)
    assert any(candidate["config"]["form"] != "fma" for candidate in candidates)


@with_libraries
class TestAsTwoProducts:
    """No fused kernel on tensor cores has room for heads of this size."""

    DEPTH = 2056

    def test_it_compiles(self):
        inputs = place(operands(200, 203, self.DEPTH), "cpu", torch.float16)
        compiled = build(Function(partial(attend, is_causal=True)), inputs, target="sm_75")
        assert "attention_products" in tactics(compiled)

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
    def test_rows_of_the_lowest_value_of_minus_infinity_and_of_nan(self, dtype):
        query, key, value = operands(150, 203, self.DEPTH, width=70, batch=1)
        mask = torch.randn(150, 203).to(dtype)
        mask[:, 180:] = mask[0] = torch.finfo(dtype).min
        mask[1] = -math.inf
        query[0, 0, 3, 5] = value[0, 2, 70, 9] = math.nan
        compiled = check(attend, (query, key, value, mask), "cuda", dtype)
        assert "attention_products" in tactics(compiled)

    @pytest.mark.gpu
    def test_scores_beyond_float16_at_dynamic_lengths(self):
        def inputs(queries, keys):
            query, key, value = operands(queries, keys, self.DEPTH, width=64, batch=1)
            tensors = query.sign() * 2**6, (key * 2).round() * 2**6, value
            return place(tensors, "cuda", torch.float16)

        t, s = (Dim(name, min=1, max=512) for name in "ts")
        model = Function(partial(attend, scale=0.25))
        shapes = (({2: t}, {2: s}, {2: s}),)
        compiled = check(model, inputs(200, 300), "cuda", dynamic_shapes=shapes)
        assert "attention_products" in tactics(compiled)
        for sizes in [(1, 1), (77, 509)]:
            assert_matches(compiled, model, inputs(*sizes))

    @pytest.mark.gpu
    def test_many_scores_go_a_slab_at_a_time(self):
        inputs = operands(13_001, 13_001, self.DEPTH, width=24, batch=1, heads=1)
        inputs, model = place(inputs, "cuda", torch.float16), partial(attend, is_causal=True)
        compiled = build(Function(model), inputs)
        truth = model(*place(inputs, "cuda", torch.float64))
        assert relative_error(compiled(*inputs), truth) < 3 * relative_error(model(*inputs), truth)
        assert compiled.report.memory.activations < 13_001**2 * 4
