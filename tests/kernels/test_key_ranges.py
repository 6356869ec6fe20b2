"""A long attention skips the keys that its mask hides, but only if that changes nothing."""

import math

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import Function, build, place
from support.tuning import assert_all_right
from torch.export import Dim


def written(edit):
    return Function(lambda q, k, v, mask: edit(q @ k.mT / 8, mask).softmax(-1) @ v)


def added(fill):
    return written(lambda scores, _: scores + torch.full_like(scores[0, 0], fill).triu(1))


MODELS = {
    "added number": added(-1e4),
    "added infinity": added(-math.inf),
    "filled": written(lambda scores, mask: scores.masked_fill(~mask, -1e4)),
    "function": Function(attend),
}


def inputs_of(queries, keys, device, dtype=torch.float16):
    """A sliding window, and left padding that leaves the second sequence's first rows no key."""
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    start = torch.tensor([0, queries // 3]).view(2, 1, 1, 1)
    mask = (key <= query) & (key > query - 500) & (key >= start)
    return place([*operands(queries, keys, 64, heads=16), mask], device, dtype)


def has_ranges(compiled):
    return [kernel.ops for kernel in compiled.report.kernels].count(("key ranges",)) == 1


def assert_agrees(compiled, model, inputs):
    """The scores are too many for float64 on the CPU."""
    expected = model(*place(inputs, "cuda", torch.float32))
    tolerance = 1e-4 if inputs[0].dtype == torch.float32 else 3e-3
    torch.testing.assert_close(
        compiled(*inputs).float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize(("target", "name"), [("sm_75", "added number"), ("sm_90", "function")])
def test_only_a_long_attention_has_ranges(target, name):
    assert has_ranges(build(MODELS[name], inputs_of(2500, 2500, "cpu"), target=target))
    assert not has_ranges(build(MODELS[name], inputs_of(100, 100, "cpu"), target=target))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_hidden_keys_count_when_they_do_in_eager(name):
    """Ordinary operands, then a NaN, an infinite value, and a score that beats the fill."""
    model, inputs = MODELS[name], inputs_of(2500, 2601, "cuda")
    compiled = build(model, inputs)
    assert has_ranges(compiled)
    assert_agrees(compiled, model, inputs)
    for operand, number in [(1, math.nan), (2, math.inf)]:
        spoiled = [x.clone() for x in inputs]
        spoiled[operand][1, 15, 2600, 63] = number
        assert_agrees(compiled, model, spoiled)
    query, key, *_ = inputs
    query[0, 0], key[0, 0] = 64, -64
    key[0, 0, 1500] = 64
    assert_agrees(compiled, model, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_candidate_is_right_and_sizes_may_change(dtype, tried):
    t, s = (Dim(name, min=1, max=3000) for name in "ts")
    shapes = (({2: t}, {2: s}, {2: s}, {2: t, 3: s}),)
    model, inputs = MODELS["function"], inputs_of(2500, 2400, "cuda", dtype)
    compiled = build(model, inputs, dynamic_shapes=shapes, optimization_level=1)
    assert has_ranges(compiled)
    assert_all_right([candidate for candidate in tried() if candidate["tactic"] == "attention"])
    for sizes in [(2500, 2400), (1, 1), (1300, 90), (70, 3000)]:
        assert_agrees(compiled, model, inputs_of(*sizes, "cuda", dtype))
