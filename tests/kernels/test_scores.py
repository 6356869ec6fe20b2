"""Biases that attention computes in its kernel, and its edits: soft caps and other functions."""

import math
import random

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import Function, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import randn
from torch.export import Dim


def decomposed(q, k, v, by_line, by_column):
    """SAM's: the keys are the pixels of an image."""
    return attend(q, k, v, (by_line[..., None] + by_column[..., None, :]).flatten(-2))


def decomposed_inputs(queries, lines, columns, depth, **sizes):
    q, k, v = operands(queries, lines * columns, depth, **sizes)
    return q, k, v, randn(*q.shape[:3], lines), randn(*q.shape[:3], columns)


def distances(q, k):
    keys, queries = (torch.arange(x.shape[2], device=x.device) for x in (k, q))
    return keys - queries[:, None]


def capped(q, k, v):
    scores = 5 * (q @ k.mT / 4 / 5).tanh()
    lowest = torch.finfo(q.dtype).min
    return (scores + (distances(q, k) > 0).to(q.dtype) * lowest).softmax(-1) @ v


def windowed(q, k, v, table):
    """The scores are read twice, and scaled by a gather."""
    scores = q @ k.mT / 4
    scores = scores * scores.sigmoid() * table[:, distances(q, k).clamp(-7, 7) + 7]
    return scores.masked_fill(distances(q, k).abs() > 70, -math.inf).softmax(-1) @ v


def capped_then_biased(q, k, v, bias):
    return ((q @ k.mT / 4).tanh() * 3 + bias).softmax(-1) @ v


def tactics_of(compiled):
    return [kernel.tactic for kernel in compiled.report.kernels]


def has_softmax(compiled):
    return any("exp" in kernel.ops for kernel in compiled.report.kernels)


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize("side", [14, 64])
def test_a_decomposed_bias_is_never_written(target, side):
    inputs = place(decomposed_inputs(1024, side, side, 64, batch=1, heads=12), "cpu", torch.half)
    assert tactics_of(build(Function(decomposed), inputs, target=target)) == ["attention"]


def test_a_large_bias_of_positions_is_not_stored_in_the_engine():
    def alibi(q, k, v):
        slopes = torch.tensor([0.5, 0.25, 0.125, 0.0625], dtype=q.dtype)[:, None, None]
        return (q @ k.mT - slopes * distances(q, k).abs()).softmax(-1) @ v

    inputs = place(operands(1024, 1024, 64, batch=1, heads=4), "cpu", torch.half)
    (kernel,) = build(Function(alibi), inputs, target="sm_90").report.kernels
    assert kernel.bytes < 2 * 4 * inputs[0].nbytes


def test_a_soft_cap_skips_the_future():
    inputs = place(operands(1024, 1024, 64, batch=8, heads=32), "cpu", torch.half)
    kernels = build(Function(capped), inputs, target="sm_90").report.kernels
    assert [kernel.ops[0] for kernel in kernels] == ["norms", "key ranges", "attention"]


EDITS = {
    capped: lambda q, k: [],
    windowed: lambda q, k: [randn(q.shape[1], 15)],
    capped_then_biased: lambda q, k: [randn(len(q), 1, q.shape[2], k.shape[2])],
}


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [(capped, torch.float16), (windowed, torch.float32), (capped_then_biased, torch.float16)],
)
def test_an_edit_is_part_of_the_attention(edit, dtype, device):
    q, k, v = operands(90, 83, 16)
    compiled = check(edit, [q, k, v, *EDITS[edit](q, k)], device, dtype)
    assert "attention" in tactics_of(compiled)
    assert not has_softmax(compiled)


def test_an_edit_at_every_length(device):
    queries, keys = Dim("queries", min=1, max=300), Dim("keys", min=1, max=300)
    model = Function(windowed)

    def inputs(*lengths):
        return place((*operands(*lengths, 16), randn(3, 15)), device, torch.float16)

    shapes = (({2: queries}, {2: keys}, {2: keys}, None),)
    compiled = build(model, inputs(70, 80), dynamic_shapes=shapes)
    assert not has_softmax(compiled)
    for lengths in [(1, 1), (3, 200), (150, 129), (200, 17)]:  # The last has rows with no key.
        assert_matches(compiled, model, inputs(*lengths))


def test_an_edit_that_sinks_a_row_lets_a_finite_fill_count(device):
    def model(q, k, v):
        scores = q @ k.mT
        scores = torch.where(scores > 3, scores, -math.inf)
        return scores.masked_fill(distances(q, k) > 0, torch.finfo(q.dtype).min).softmax(-1) @ v

    check(model, operands(20, 30, 16), device)


def test_a_computed_bias_overflows_as_a_stored_one_does(device):
    *heads, by_line, by_column = decomposed_inputs(40, 5, 8, 16)
    by_line[:, :, 0] = by_column[:, :, 0] = torch.finfo(torch.float16).min
    inputs = place((*heads, by_line, by_column), device, torch.float16)
    result = build(Function(decomposed), inputs)(*inputs)
    assert torch.equal(result[:, :, 0], torch.zeros_like(result[:, :, 0]))


def random_case(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = {"batch": draw.randint(2, 3), "heads": draw.randint(9, 14)}
    queries, depth = draw.randint(130, 400), draw.choice([32, 64, 80])
    if seed < 2:
        return decomposed, decomposed_inputs(queries, *[(6, 64), (13, 14)][seed], depth, **sizes)
    q, k, v = operands(queries, draw.randint(400, 500), depth, **sizes)
    return windowed, [q, k, v, *EDITS[windowed](q, k)]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_every_candidate_is_right(seed, tried):
    check(*random_case(seed), "cuda", torch.float16, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert any("has_scorer" in candidate["config"] for candidate in candidates)


@pytest.mark.gpu
def test_few_queries_of_shared_heads_split_their_keys(tried):
    def model(q, k, v, by_line, by_column):
        bias = (by_line[..., None] + by_column[..., None, :]).flatten(-2)
        return attend(q, k, v, bias, enable_gqa=True)

    inputs = decomposed_inputs(3, 37, 32, 32, batch=1, heads=4, groups=2)
    check(model, inputs, "cuda", torch.float16, optimization_level=1)
    assert_all_right(tried())
