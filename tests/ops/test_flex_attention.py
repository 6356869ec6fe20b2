"""`flex_attention` runs in the engine, as one attention."""

import math

import pytest
import torch
from support.attention import operands
from support.harness import Function, assert_matches, build, check, place
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def assert_is_one_attention(compiled):
    ops = [op for kernel in compiled.report.kernels for op in kernel.ops]
    assert "attention" in ops
    assert "exp" not in ops


def test_a_soft_cap_and_a_table_within_documents(device):
    """The last document's queries see no key."""

    def model(q, k, v, table, documents):
        def score_mod(score, batch, head, query, key):
            return 4 * (score / 4).tanh() + table[head, query - key + 39].to(score.dtype)

        def mask_mod(batch, head, query, key):
            return (query >= key) & (documents[batch, query] == documents[batch, key])

        mask = create_block_mask(mask_mod, 2, None, 50, 40, device=q.device)
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    documents = torch.arange(50) // torch.tensor([[20], [15]])
    inputs = [*operands(50, 40, 16, heads=4, groups=2), torch.randn(4, 89), documents]
    assert_is_one_attention(check(model, inputs, device, torch.float16))


def test_a_window_in_the_scores_at_every_length(device):
    def score_mod(score, batch, head, query, key):
        return torch.where(query - key < 9, score - (query - key).abs() / (head + 2), -math.inf)

    def inputs(length):
        return place(operands(length, length, 16), device)

    model = Function(lambda q, k, v: flex_attention(q, k, v, score_mod, scale=0.3))
    length = {2: Dim("length", min=2, max=100)}
    compiled = build(model, inputs(20), dynamic_shapes=((length,) * 3,))
    assert_is_one_attention(compiled)
    assert_matches(compiled, model, inputs(77))


def test_the_sums_of_its_weights(device):
    def model(q, k, v):
        result, more = flex_attention(q, k, v, return_aux=AuxRequest(lse=True))
        return result, more.lse

    check(model, operands(20, 30, 16), device)
