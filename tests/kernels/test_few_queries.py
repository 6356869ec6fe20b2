"""Attention of a few queries to many keys, as in a step of a language model.

A group's heads share a block, blocks split the keys, and hidden stretches of a cache are not read.
"""

import json
import math
import os
import random
from functools import partial

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import Function, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch.export import Dim

grouped = partial(attend, enable_gqa=True)


def stretches(*ends, keys, queries=1):
    """A mask that shows each sequence's keys from a start to an end, which grows with the query."""
    start, end = torch.tensor(ends).T[..., None, None, None]
    key = torch.arange(keys)
    return (start <= key) & (key < end + torch.arange(queries)[:, None])


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_75", torch.float16), ("sm_89", torch.float64), ("sm_90", torch.bfloat16)],
    ids=str,
)
def test_the_keys_are_split_and_the_merge_applies_a_gate(target, dtype):
    def model(query, key, value, mask):
        return grouped(query, key, value, mask) * query.sigmoid()

    inputs = (*operands(1, 8192, 64, batch=1, heads=8, groups=2), stretches((0, 9), keys=8192))
    compiled = build(Function(model), place(inputs, "cpu", dtype), target=target)
    gate = ["generated"] if dtype == torch.float64 else []
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["attention"] * 2 + gate


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_cache_of_unbounded_length_compiles(dtype):
    inputs = (*operands(1, 4096, 64, batch=1, heads=8, groups=2), stretches((0, 9), keys=4096))
    keys = Dim("keys")
    shapes = ((None, {2: keys}, {2: keys}, {3: keys}),)
    inputs = place(inputs, "cpu", dtype)
    compiled = build(Function(grouped), inputs, target="sm_80", dynamic_shapes=shapes)
    assert ("merge",) in [kernel.ops for kernel in compiled.report.kernels]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_cache_that_may_grow_is_read_through_a_ring(target, tried, tmp_path):
    inputs = (*operands(1, 512, 64, batch=1, heads=32, groups=8), stretches((0, 9), keys=512))
    keys = Dim("keys", max=32768)
    shapes = ((None, {2: keys}, {2: keys}, {3: keys}),)
    inputs = place(inputs, "cpu", torch.bfloat16)
    build(Function(grouped), inputs, target=target, dynamic_shapes=shapes)
    logs = (json.loads(path.read_text()) for path in (tmp_path / "dump").glob("*.estimates.json"))
    tilings = [each["config"] for log in logs for each in log["candidates"]]
    on_tensor_cores = [tiling for tiling in tilings if tiling.get("form") == "mma"]
    assert on_tensor_cores and all(t["split"] > 1 and t["stages"] > 1 for t in on_tensor_cores)


def test_a_long_prompt_does_not_multiply_the_partial_results():
    inputs = place(operands(2, 8192, 64, batch=1, heads=8, groups=2), "cpu", torch.float16)
    shapes = (({2: Dim("t", min=1, max=8192)}, None, None),)
    compiled = build(Function(grouped), inputs, target="sm_90", dynamic_shapes=shapes)
    assert ("merge",) in [kernel.ops for kernel in compiled.report.kernels]
    assert compiled.report.memory.activations < 2 * 8192 * 8 * 64 * 4


def random_case(seed):
    """Each kind of mask comes up in turn."""
    draw = random.Random(seed)
    depth = draw.choice([40, 64, 80, 100, 128, 256])
    width = draw.choice([depth, depth, draw.randint(1, 150)])
    queries, keys = draw.choice([1, 1, 3, 7, 16]), draw.randint(3000, 7000)
    groups, batch = draw.randint(1, 3), draw.randint(1, 3)
    heads = groups * draw.choice([1, 3, 4, 7, 20])
    inputs = operands(queries, keys, depth, width=width, batch=batch, heads=heads, groups=groups)
    ends = [sorted(draw.sample(range(keys), 2)) for _ in range(batch)]
    masks = [
        [],
        [stretches(*ends, keys=keys, queries=queries)],
        [torch.randn(heads, 1, keys)],
        [torch.rand(heads, queries, keys) < 0.002],
    ]
    return (*inputs, *masks[seed % 4])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_is_right(seed, tried):
    dtype = [torch.float16, torch.bfloat16, torch.float16, torch.float32, torch.float64][seed]
    check(grouped, random_case(seed), "cuda", dtype, optimization_level=2)
    candidates = [candidate for candidate in tried() if candidate["tactic"] == "attention"]
    assert_all_right(candidates)
    assert any(candidate["config"]["split"] > 1 for candidate in candidates)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "groups", "depth"), [(1, 32, 8, 64), (3, 20, 1, 40)])
def test_a_cluster_merges_its_own_results(batch, heads, groups, depth, tried):
    def model(query, key, value, mask):
        return grouped(query, key, value, mask) * query.sigmoid()

    tensors = operands(1, 2000, depth, batch=batch, heads=heads, groups=groups)
    mask = stretches(*[(700, 1990), (0, 3), (5, 5)][:batch], keys=2000)
    check(model, (*tensors, mask), "cuda", torch.bfloat16, optimization_level=2)
    candidates = [candidate for candidate in tried() if candidate["tactic"] == "attention"]
    assert_all_right(candidates)
    has_clusters = (
        torch.cuda.get_device_capability() >= (9, 0) and "CUPOLA_LIMITS" not in os.environ
    )
    assert any(candidate["config"]["is_cluster"] for candidate in candidates) == has_clusters


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_hidden_stretches_of_a_cache_are_not_read(dtype):
    """An empty end, left padding, a window and a sequence with no keys. A NaN would show a read."""
    ends, keys, tile = [(0, 256), (8000, 9000), (3333, 3400), (0, -1)], 9001, 1024
    mask = stretches(*ends, keys=keys, queries=2)
    inputs = place((*operands(2, keys, 64, batch=4, heads=8, groups=2), mask), "cuda", dtype)
    compiled = check(grouped, inputs, "cuda", dtype)
    expected = compiled(*inputs)
    for sequence, (start, end) in enumerate(ends):
        for cache in inputs[1:3]:
            cache[sequence, :, : max(start - tile, 0)] = cache[sequence, :, end + tile :] = math.nan
    assert torch.equal(compiled(*inputs), expected)


@pytest.mark.gpu
def test_a_block_scans_a_long_mask_in_several_rounds():
    keys = 20_000
    mask = torch.zeros(70, 1, 1, keys, dtype=torch.bool)
    mask.scatter_(3, torch.randint(keys, (70, 1, 1, 3)), True)
    check(attend, (*operands(1, keys, 8, batch=70, heads=2), mask), "cuda", torch.float16)


def test_nan_and_infinite_scores_pass_through_the_merge(device):
    query, key, value = operands(2, 3000, 64, batch=1, heads=8, groups=4)
    key[0, 0, 2900, 1] = value[0, 1, 1500, 7] = math.nan
    key[0, 2, :2000] *= 300
    check(grouped, (query, key, value), device, torch.float16)


def test_a_written_softmax_over_no_shown_keys_is_nan(device):
    def model(query, key, value, mask):
        return (query @ key.mT / 8).masked_fill(~mask, -math.inf).softmax(-1) @ value

    mask = stretches((0, 0), (2000, 2010), keys=3000)
    check(model, (*operands(1, 3000, 64), mask), device, torch.float16)


def test_causal_queries_of_one_group_see_different_keys(device):
    inputs = operands(37, 37, 64, heads=10, groups=2)
    check(partial(grouped, is_causal=True), inputs, device, torch.float16)


def test_dynamic_lengths_and_repeatable_bits(device):
    def inputs(batch, queries, keys):
        mask = stretches(*[(keys // 3, keys // 2 + 1)] * batch, keys=keys, queries=queries)
        tensors = operands(queries, keys, 64, batch=batch, heads=6, groups=2)
        return place((*tensors, mask), device, torch.float16)

    b, t, s = Dim("b", min=1, max=4), Dim("t", min=1, max=64), Dim("s", min=1, max=8192)
    shapes = (({0: b, 2: t}, {0: b, 2: s}, {0: b, 2: s}, {0: b, 2: t, 3: s}),)
    model = Function(grouped)
    compiled = check(model, inputs(2, 2, 4000), device, dynamic_shapes=shapes)
    for sizes in [(1, 1, 1), (3, 1, 8191), (1, 45, 700)]:
        arguments = inputs(*sizes)
        assert_matches(compiled, model, arguments)
        assert torch.equal(compiled(*arguments), compiled(*arguments))
