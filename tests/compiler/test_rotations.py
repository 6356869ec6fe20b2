"""Rotary embeddings share a kernel with the norm before them, for queries and keys together."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import Parts, assert_matches, build, check, place
from torch import nn, randn
from torch.export import Dim

HEAD = 32


def by_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def by_pairs_in_float32(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-odd, even], -1).flatten(-2)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) * cos.to(wide) + turned.to(wide) * sin.to(wide)).to(x.dtype)


def each_half_by_itself(x, cos, sin):
    (low, high), cos, sin = x.chunk(2, -1), cos[..., : HEAD // 2], sin[..., : HEAD // 2]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def partial(x, cos, sin):
    return torch.cat([by_halves(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]], -1)


class SpelledNorm(nn.RMSNorm):
    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )


def attention(rotate, norm):
    def forward(m, x, cos, sin):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)) for layer in m.layers)
        q, k = m.norms[0](q), m.norms[1](k)
        if rotate is by_pairs_in_float32:  # As diffusers has it.
            q, k = (rotate(y, cos[:, None], sin[:, None]).transpose(1, 2) for y in (q, k))
        else:
            q, k = (rotate(y.transpose(1, 2), cos, sin) for y in (q, k))
        return F.scaled_dot_product_attention(q, k, v.transpose(1, 2), enable_gqa=True)

    norms = nn.ModuleList(norm(HEAD, eps=1e-5) for _ in range(2))
    for parameter in norms.parameters():
        nn.init.normal_(parameter, 1, 0.3)
    layers = nn.ModuleList(nn.Linear(64, heads * HEAD) for heads in (4, 2, 2))
    return Parts(forward, layers=layers, norms=norms)


def inputs(length=50):
    return randn(2, length, 64), randn(length, HEAD), randn(length, HEAD)


CASES = [
    (by_halves, nn.Identity),
    (by_halves, SpelledNorm),
    (by_pairs_in_float32, nn.RMSNorm),
    (each_half_by_itself, nn.LayerNorm),
    (partial, nn.Identity),
]


@pytest.mark.parametrize(("rotate", "norm"), CASES)
def test_one_kernel_lies_between_the_projection_and_the_attention(rotate, norm):
    model = attention(rotate, norm).half()
    compiled = build(model, place(inputs(), "cpu", torch.float16), target="sm_90")
    tactics = [kernel.tactic for kernel in compiled.report.kernels]
    assert tactics == ["product", "generated", "attention"]


@pytest.mark.parametrize(("rotate", "norm"), [*CASES, (partial, nn.RMSNorm)])
def test_the_result_is_eager_s(rotate, norm, device):
    check(attention(rotate, norm), inputs(), device, torch.float16)


def test_any_length(device):
    model, length = attention(by_halves, nn.RMSNorm).to(device), Dim("length", min=1, max=100)
    shapes = (({1: length}, {0: length}, {0: length}),)
    compiled = build(model, place(inputs(), device), dynamic_shapes=shapes)
    for size in (1, 77):
        assert_matches(compiled, model, place(inputs(size), device))


def test_keys_that_are_read_before_they_are_rotated(device):
    def forward(m, x, cos, sin):
        q, k = m.norm(m.both(x).unflatten(-1, (-1, HEAD))).chunk(2, 2)
        return by_halves(q, cos[:, None], sin[:, None]), by_halves(k, sin[:, None], cos[:, None]), k

    check(Parts(forward, both=nn.Linear(64, 4 * HEAD), norm=nn.RMSNorm(HEAD)), inputs(), device)


def joint():
    def forward(m, text, image, cos, sin):
        heads = torch.cat([m.of_text(text), m.of_image(image)], 1)
        return by_pairs_in_float32(heads, cos[:, None], sin[:, None])

    norms = {name: nn.RMSNorm(HEAD, eps=1e-5) for name in ("of_text", "of_image")}
    for norm in norms.values():
        nn.init.normal_(norm.weight, 1, 0.3)
    return Parts(forward, **norms), [randn(1, 9, 3, HEAD), randn(1, 41, 3, HEAD), *inputs()[1:]]


def test_two_sequences_with_norms_of_their_own(device):
    assert len(check(*joint(), device, torch.float16).report.kernels) == 1
