"""The engines that choose tokens, against transformers' processors and `multinomial`."""

import functools
import math

import pytest
import torch
from support.harness import build
from torch.export import Dim

transformers = pytest.importorskip("transformers")
from cupola.generation import choice  # noqa: E402

pytestmark = pytest.mark.xdist_group("choice")

VOCABULARY = 20_011  # A GPU sorts rows this long as it does a real model's.
Heat = transformers.TemperatureLogitsWarper
TopK, TopP = transformers.TopKLogitsWarper, transformers.TopPLogitsWarper


@functools.cache
def engines(device):
    logits, batch = torch.randn(1, 1, VOCABULARY, device=device).bfloat16(), Dim("batch", max=16)
    return {
        name: build(x, given, dynamic_shapes=[{0: batch} if y.dim() > 1 else None for y in given])
        for name, (x, given) in choice.examples(logits).items()
    }


def assert_same_tokens(logits, processors, samples):
    processors, found = transformers.LogitsProcessorList(processors), []
    ours = choice.on_engine(engines(logits.device.type), processors, samples)
    for choose in (ours, choice.in_pytorch(processors, samples)):
        torch.manual_seed(0)
        texts = [logits.new_zeros(len(logits), length, dtype=torch.int64) for length in range(1, 6)]
        found.append(torch.cat([torch.cat(choose(text, logits)) for text in texts]))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    "processors",
    [
        *([], [Heat(0.3)], [TopK(1)], [TopK(7)], [TopK(10**6)], [TopP(0.3)], [TopP(0)]),
        [Heat(1.7), TopK(50), TopP(0.8)],
    ],
    ids=lambda processors: ",".join(str(vars(x)) for x in processors),
)
def test_a_seed_gives_transformers_tokens(device, processors, monkeypatch):
    """Some rows have long runs of equal logits, which top-k keeps whole and top-p divides."""
    if device == "cpu":  # Only a GPU's sort keeps equal ones in order anyway.
        engines(device)
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))
    logits = torch.randn(8, 1, VOCABULARY) * 3
    logits[:4] = logits[:4].round().clamp(max=9)
    logits[5, :, 3:] = -math.inf
    assert_same_tokens(logits.to(device, torch.bfloat16), processors, samples=True)


@pytest.mark.parametrize("samples", [False, True])
def test_tokens_are_ruled_out_for_as_long_as_they_should_be(device, samples):
    logits = torch.zeros(2, 1, VOCABULARY, dtype=torch.bfloat16, device=device)
    logits[..., :5] = torch.tensor([200, 150, 100, 50, 250])
    processors = [
        transformers.MinLengthLogitsProcessor(5, 0, device),
        transformers.MinNewTokensLengthLogitsProcessor(1, 3, 1, device),
        transformers.SuppressTokensLogitsProcessor([4], device),
        transformers.SuppressTokensAtBeginLogitsProcessor([2], 2, device),
    ]
    assert_same_tokens(logits, processors, samples)


def test_logits_that_allow_no_draw(device):
    logits = torch.randn(4, 1, VOCABULARY, device=device).bfloat16()
    logits[0, 0, 77], logits[1, 0, 5], logits[2] = math.nan, math.inf, -math.inf
    assert_same_tokens(logits, [], samples=False)
    tokens, checked = choice.on_engine(engines(device), [], samples=True)(logits[:, 0], logits)
    assert checked[:, 0].tolist() == [-1, -1, -1, tokens[3]]
    assert ((tokens >= 0) & (tokens < VOCABULARY)).all()


@pytest.mark.parametrize(
    "processors",
    [
        [TopP(0.5), Heat(2.0)],
        [TopK(5, filter_value=-1.0)],
        [TopP(0.5, min_tokens_to_keep=2)],
        [transformers.RepetitionPenaltyLogitsProcessor(1.2), TopK(5)],
        [type("Derived", (TopK,), {})(5)],
    ],
)
def test_other_processors_are_left_to_pytorch(processors):
    assert choice.on_engine(engines("cpu"), processors, samples=True) is None
