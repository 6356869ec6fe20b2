"""The forms of the attention kernel, on grids large enough for Hopper's to be chosen.

Without a GPU they are chosen and compiled. On one, every candidate that the tuner tries must be
right, not only the winner.
"""

import math
import os
import random
import re
from functools import partial

import pytest
import torch
from support.attention import attend, operands, plain_reference  # noqa: F401
from support.harness import Function, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch.export import Dim

# The tensor cores of sm_75 lack bfloat16.
BFLOAT = torch.float16 if os.environ.get("CUPOLA_LIMITS") == "sm_75" else torch.bfloat16
HALVES = [torch.float16, BFLOAT]
MANY = {"batch": 5, "heads": 30}  # More than there are multiprocessors.


def best_form():
    """The form that suits large problems on this GPU."""
    limits = os.environ.get("CUPOLA_LIMITS") or "sm_{}{}".format(
        *torch.cuda.get_device_capability()
    )
    return "wgmma" if limits == "sm_90" else "mma"


@pytest.fixture
def forms(tmp_path, monkeypatch):
    """Gives the forms of the attention kernels that have been compiled."""
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path / "dump"))

    def find():
        sources = "".join(path.read_text() for path in (tmp_path / "dump").glob("*.cu"))
        return set(re.findall(r"attention::by_(\w+)", sources))

    return find


def gated(query, key, value, gate):
    return (attend(query, key, value, is_causal=True) * gate.sigmoid()).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("target", "form"),
    [("sm_75", "mma"), ("sm_80", "mma"), ("sm_89", "mma"), ("sm_90", "wgmma"), ("sm_120", "mma")],
)
def test_long_sequences_compile_to_the_target_s_form(target, form, forms):
    """The same kernel applies the gate."""
    inputs = [torch.empty(1, 16, 4096, 64, dtype=torch.float16) for _ in range(4)]
    compiled = build(Function(gated), inputs, target=target)
    assert forms() == {form}
    assert len(compiled.report.kernels) == 1


def random_case(seed):
    """Each kind of mask comes up in turn."""
    draw = random.Random(seed)
    depth = draw.choice([[64], [128], [24, 40, 80, 96], [160, 192, 256]][seed % 4])
    width = draw.choice([depth, depth, draw.randrange(8, 200, 8)])
    queries, keys = draw.randint(65, 450), draw.randint(65, 450)
    groups, batch = draw.randint(3, 7), draw.randint(3, 6)
    heads = groups * draw.randint(1, 3)
    inputs = operands(queries, keys, depth, width=width, batch=batch, heads=heads, groups=groups)
    masks = [
        [],
        [torch.rand(batch, 1, 1, keys) < 0.7],
        [],
        [torch.randn(heads, queries, keys)],
        [torch.rand(batch, 1, queries, keys) < 0.7],
    ]

    def model(*arguments):
        return attend(*arguments, is_causal=seed % 5 == 0, enable_gqa=True).transpose(1, 2)

    return model, (*inputs, *masks[seed % 5])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_every_candidate_is_right(seed, tried):
    check(*random_case(seed), "cuda", HALVES[seed % 2], optimization_level=3)
    candidates = [candidate for candidate in tried() if candidate["tactic"] == "attention"]
    assert_all_right(candidates)
    assert best_form() in {candidate["config"]["form"] for candidate in candidates}


@pytest.mark.gpu
class TestOnALargeGrid:
    @pytest.fixture(autouse=True)
    def _reaches_the_form(self, forms):
        yield
        assert forms() == {best_form()}

    def test_a_gate_after_causal_attention(self):
        inputs = operands(333, 333, 72, **MANY)
        check(gated, (*inputs, torch.randn_like(inputs[0])), "cuda", BFLOAT)

    def test_slices_of_one_projection_with_a_negative_scale(self):
        def model(packed):
            return attend(*packed.unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4), scale=-0.2)

        check(model, [torch.randn(32, 128, 3 * 12 * 64)], "cuda", torch.float16)

    def test_padding(self):
        """One sequence has no key, and another has none until its last tile."""
        keep = torch.arange(300) >= torch.tensor([0, 290, 300, 1, 130])[:, None]
        check(attend, (*operands(250, 300, 64, **MANY), keep[:, None, None]), "cuda", torch.float16)

    def test_rows_of_the_lowest_value_and_of_minus_infinity(self):
        mask = torch.randn(250, 400).to(BFLOAT)
        mask[:, 380:] = mask[0] = mask[2, :300] = torch.finfo(mask.dtype).min
        mask[1] = -math.inf
        check(attend, (*operands(250, 400, 64, **MANY), mask), "cuda", BFLOAT)

    def test_peaks_that_rise_are_huge_or_are_nan(self):
        """A NaN must stay in its rows, though a block goes on to other heads."""
        query, key, value = operands(250, 500, 64, **MANY)
        key[0] *= torch.linspace(0.1, 12, 500)[:, None]
        query[1], key[1] = query[1].sign() * 2**12, (key[1] * 8).round() * 2**8
        key[3, :, 300] *= 60  # By the peaks so far, its weights would overflow even float32.
        query[2, 0, 3, 5] = key[2, 1, 440, 0] = value[2, 2, 70, 9] = math.nan
        check(attend, (query, key, value), "cuda", torch.float16)

    def test_dynamic_lengths_and_repeatable_bits(self):
        def inputs(batch, queries, keys):
            return place(operands(queries, keys, 128, batch=batch, heads=16), "cuda", torch.float16)

        b, t, s = (Dim(name, min=1, max=1024) for name in "bts")
        shapes = (({0: b, 2: t}, {0: b, 2: s}, {0: b, 2: s}),)
        model = Function(partial(attend, is_causal=True))
        compiled = check(model, inputs(4, 500, 512), "cuda", dynamic_shapes=shapes)
        for sizes in [(1, 1, 1), (3, 17, 300), (5, 385, 129)]:
            arguments = inputs(*sizes)
            assert_matches(compiled, model, arguments)
            assert torch.equal(compiled(*arguments), compiled(*arguments))

    @pytest.mark.parametrize("axes", [(1, 1), (1, 2)], ids=["heads_outside", "tokens_outside"])
    def test_as_many_heads_as_tokens(self, axes):
        """The shape alone does not tell how the result is laid out."""
        inputs = operands(96, 96, 64, batch=2, heads=96)
        check(lambda *x: attend(*x).transpose(*axes).tanh(), inputs, "cuda", torch.float16)

    def test_a_partial_tile_leaves_the_rows_after_it_alone(self):
        """With all blocks at work at once, a stray row would not be written again."""
        inputs = operands(200, 512, 128, batch=4, heads=16)
        check(partial(attend, is_causal=True), inputs, "cuda", torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "mask"), [(128, "padding"), (37, "bias"), (64, None)])
def test_strict_float32_on_tensor_cores(depth, mask, tried):
    """Over so many keys, the truncated sums of tensor cores would pass the error bound."""
    if os.environ.get("CUPOLA_LIMITS") == "sm_75" or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    query, key, value = operands(200, 3001, depth, heads=8)
    masks = {"padding": [torch.rand(2, 1, 1, 3001) < 0.8], "bias": [torch.randn(200, 3001)]}
    inputs = place([query, key, value + 3, *masks.get(mask, [])], "cuda")
    compiled = check(attend, inputs, "cuda", optimization_level=2)
    candidates = tried()
    assert_all_right(candidates)
    assert any(candidate["config"].get("form") == "mma" for candidate in candidates)
    inputs[2][0, 1, 70, 5], inputs[2][1, 2, 9, 0] = math.inf, math.nan
    assert_matches(compiled, Function(attend), inputs)
