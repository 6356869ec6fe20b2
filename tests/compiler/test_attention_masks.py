"""A mask that selects hides whatever its keys hold, and one that is added does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, assert_matches, build, check, place
from support.tuning import assert_all_right
from torch import nn

import cupola

QUERIES, KEYS, SHOWN = 70, 150, 37
LOWEST = "lowest"


def fill_of(scores, fill):
    return torch.finfo(scores.dtype).min if fill == LOWEST else fill


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def padded(fill):
    return lambda s, pad, _: s.masked_fill(pad, fill_of(s, fill))


def causal(fill):
    return lambda s, *_: s.masked_fill(future(s), fill_of(s, fill))


def then(*edits):
    def edit(scores, *operands):
        for each in edits:
            scores = each(scores, *operands)
        return scores

    return edit


def biased(scores, _, bias):
    return scores + bias


SELECTS = {
    "infinity": padded(-math.inf),
    "large": padded(-1e4),
    "small": padded(-3.0),
    "tensor": lambda s, pad, bias: torch.where(~pad, s, bias),
    "bias first": then(biased, padded(-1e4)),
    "bias last": then(padded(-3e4), biased),
    "bias around": then(biased, padded(-5.0), lambda s, _, bias: s - 2 * bias),
    "scaled after": then(padded(-8.0), lambda s, *_: s / 4, biased),
    "tensor scale after": then(padded(-8.0), lambda s, *_: s / torch.tensor(8.0).sqrt()),
    "two fills": then(causal(-math.inf), padded(-1e4)),
    "causal too": then(biased, causal(-math.inf), padded(-math.inf)),
    "causal with a number": then(causal(-2.0), padded(-2.0)),
}


def operands(device, dtype):
    """The first sequence has SHOWN keys, and the second has none."""
    q, k, v = (torch.randn(2, 2, length, 64) for length in (QUERIES, KEYS, KEYS))
    pad = (torch.arange(KEYS) >= torch.tensor([[SHOWN], [0]]))[:, None, None]
    return place([q, k, v, pad, torch.randn(2, QUERIES, KEYS)], device, dtype)


def attend(edit):
    return Function(lambda q, k, v, pad, bias: edit(q @ k.mT / 8, pad, bias).softmax(-1) @ v)


def compile_whole(model, inputs, **options):
    compiled = build(model, inputs, **options)
    ops = [op for kernel in compiled.report.kernels for op in kernel.ops]
    assert ops.count("attention") == 1 and "matmul" not in ops
    return compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["f32", "f16"])
@pytest.mark.parametrize("name", SELECTS)
def test_hidden_keys_have_no_effect(name, dtype, device):
    model, inputs = attend(SELECTS[name]), operands(device, dtype)
    compiled = compile_whole(model, inputs)
    keys = inputs[1]
    keys[:, :, SHOWN:] = torch.finfo(dtype).max
    keys[:, :, SHOWN::3], keys[:, :, SHOWN + 1 :: 3] = math.nan, math.inf
    assert_matches(compiled, model, inputs)
    assert compiled(*inputs)[0].isfinite().all()


@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e4, 0.0])
def test_hidden_future_has_no_effect(fill, device):
    model, inputs = attend(causal(fill)), operands(device, torch.float16)
    compiled = compile_whole(model, inputs)
    assert compiled.report.memory.weights == 0
    inputs[1][:, :, SHOWN] = math.nan
    assert_matches(compiled, model, inputs)


def test_a_fill_outweighs_scores_that_are_lower(device):
    model, inputs = attend(causal(-1e9)), operands(device, torch.float32)
    inputs[0].abs_()
    inputs[1][:, :, 0] = -1e12
    assert_matches(compile_whole(model, inputs), model, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_bias_is_lost_beside_the_fill_of_a_wholly_masked_row(dtype, device):
    model, inputs = attend(then(padded(LOWEST), biased)), operands(device, dtype)
    torch.testing.assert_close(
        compile_whole(model, inputs)(*inputs)[1], model(*inputs)[1], atol=5e-3, rtol=0
    )


ADDED = {
    "padding": attend(lambda s, pad, _: s + pad * -1e9),
    "causal": attend(lambda s, *_: s + torch.full_like(s[0, 0], -math.inf).triu(1)),
    "beside a fill": attend(then(causal(-math.inf), lambda s, pad, _: s + pad * -1e9)),
}


@pytest.mark.parametrize("name", ADDED)
def test_added_masks_hide_no_nan(name, device):
    model, inputs = ADDED[name], operands(device, torch.float32)
    inputs[3] = inputs[3][:1]
    compiled = compile_whole(model, inputs)
    inputs[1][0, 0, SHOWN + 1] = math.nan
    assert_matches(compiled, model, inputs)


def test_causal_mask_of_floats_hides_no_nan_from_the_function():
    mask = nn.Transformer.generate_square_subsequent_mask(12)
    q, k, v = torch.randn(3, 1, 2, 12, 8)
    k[0, 0, 5] = math.nan
    compiled = check(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), [q, k, v], "cpu")
    assert compiled.report.memory.weights == 0


class Tempered(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = nn.Parameter(torch.full((2, 1, 1), float(temperature)))

    def forward(self, q, k, v):
        return ((q @ k.mT) * self.temperature).softmax(-1) @ v


@pytest.mark.parametrize("temperature", [0.1, 50, 1e-6])
def test_temperature_keeps_float16_queries_in_range(temperature, device):
    model = Tempered(temperature)
    q, k, v = torch.randn(3, 1, 2, 24, 16)
    q, k = (q * 2000, k * 1e-5) if temperature > 1 else (q / 4, k * 4000)
    compiled = check(model, [q, k, v], device, torch.float16)
    assert any("attention" in kernel.ops for kernel in compiled.report.kernels)


def test_masking_survives_a_file(device, tmp_path):
    model, inputs = attend(SELECTS["bias first"]), operands(device, torch.float32)
    cupola.save(build(model, inputs), tmp_path / "model.cupola")
    inputs[1][:, :, SHOWN:] = math.nan
    assert_matches(cupola.load(tmp_path / "model.cupola"), model, inputs)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
def test_each_form_compiles_with_a_mask_and_a_bias(target):
    q, k, v = torch.empty(3, 4, 16, 1024, 64, dtype=torch.float16)
    pad, bias = torch.empty(4, 1, 1, 1024, dtype=torch.bool), q.new_empty(1024, 1024)
    for edit in (SELECTS["bias first"], causal(-1e4)):
        compile_whole(attend(edit), [q, k, v, pad, bias], target=target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "edit",
    [SELECTS["bias first"], SELECTS["causal too"], causal(-4.0), then(causal(-4.0), biased)],
    ids=["bias first", "causal too", "future", "future and bias"],
)
def test_every_candidate_on_a_large_grid_is_right(edit, tried):
    q, k, v = torch.randn(3, 6, 24, 300, 64)
    pad = torch.arange(300) >= torch.tensor([300, 290, 1, 130, 17, 64])[:, None, None, None]
    inputs = [q, k, v, pad, torch.randn(300, 300)]
    check(attend(edit), inputs, "cuda", torch.float16, optimization_level=2)
    assert_all_right([candidate for candidate in tried() if candidate["tactic"] == "attention"])
