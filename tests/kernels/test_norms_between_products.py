"""A norm that the products on either side of it take over."""

import pytest
import torch
from support.harness import Parts, assert_matches, build, check, place
from support.normed import across_norm, inputs_for, random_case
from support.tuning import assert_all_right
from torch import nn, randn

import cupola

BRIDGED = ["products_across_norm"] * 2
MANY = 6000
"""Rows that make the products persistent on Hopper."""


def tactics(compiled):
    return [kernel.tactic for kernel in compiled.report.kernels]


def planned(model, inputs, target="sm_90", **options):
    return build(model.half(), place(inputs, "cpu", torch.float16), target=target, **options)


@pytest.mark.parametrize(
    ("target", "rows", "form"),
    [
        ("sm_90", 600, {"post": True}),
        ("sm_90", 128, {"gated": True}),
        ("sm_90", MANY, {}),
        ("sm_90", MANY, {"gated": True, "norm": nn.RMSNorm}),
        ("sm_89", 1024, {"gated": True}),
        ("sm_75", 1024, {"gated": True}),
    ],
)
def test_the_norm_has_no_kernel(target, rows, form):
    model = across_norm(768, 2304, **form)
    assert tactics(planned(model, inputs_for(model, rows), target)) == BRIDGED


def test_the_report_rates_each_kernel_by_its_own_layer():
    model = across_norm(768, 2304)
    first, second = planned(model, inputs_for(model, 1024)).report.kernels
    assert (first.flops, second.flops) == (2 * 1024 * 256 * 768, 2 * 1024 * 768 * 2304)
    assert "second" not in first.modules
    assert "first" not in second.modules


def test_a_scale_that_is_more_than_its_rows_moments_is_not_folded():
    def forward(m, x, by_row):
        x = m.first(x).float()
        return m.second((x * (x.square().mean(-1, True) + by_row.float()).rsqrt()).half())

    model = Parts(forward, first=nn.Linear(256, 768), second=nn.Linear(768, 2304))
    assert "generated" in tactics(planned(model, [randn(1024, 256), torch.ones(1024, 1)]))


@pytest.mark.parametrize("turn", [torch.t, lambda x: x.flip(0)], ids=["transposed", "flipped"])
def test_rows_that_are_not_the_first_layers_keep_their_kernel(turn):
    def forward(m, x, skip):
        return m.second(m.norm(turn(m.first(x)) + skip))

    model = Parts(forward, **dict(across_norm(768, 2304).named_children()))
    assert "generated" in tactics(planned(model, inputs_for(model, 768)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [(40, 130, 333), (3001, MANY)], ids=["few", "many"])
def test_every_candidate_is_right(seed, rows, tried):
    dtype = torch.bfloat16 if seed == 2 else torch.float16
    check(*random_case(seed, rows), "cuda", dtype, optimization_level=2)
    assert_all_right(tried())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("usual", "form"),
    [(600, {"post": True}), (128, {"gated": True}), (MANY, {}), (MANY, {"gated": True})],
)
def test_any_number_of_rows_with_any_mean(usual, form):
    """With `x` zero the sums are exact, so eager loses nothing by rounding them."""
    model = across_norm(768, 2304, bias=False, **form).cuda().half()
    specs = [
        cupola.Input(min_shape=(1, size), opt_shape=(usual, size), max_shape=(usual, size))
        for size in (256, 768)
    ]
    compiled = build(model, specs)
    assert tactics(compiled) == BRIDGED
    for rows in (1, 77, usual - 3):
        x, skip = inputs_for(model, rows)
        assert_matches(compiled, model, place([x, skip], "cuda", torch.float16))
    for mean, spread in [(0.9, 1), (3, 1), (-1000, 1), (2, 0)]:
        x, skip = inputs_for(model, 100)
        skip[::3] = mean + spread * skip[::3]
        assert_matches(compiled, model, place([0 * x, skip], "cuda", torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [600, MANY])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_tiny_weights_nans_and_repeatable_bits(rows, norm):
    """The products of the gains and the weights lie below float16's normal range."""
    model = across_norm(768, 2304, norm=norm, post=rows < MANY, bias=False)
    for vector in model.norm.parameters():
        vector *= 2e-3
    model.second.weight *= 0.05
    x, skip = inputs_for(model, rows)
    skip[5, 7], skip[70, 700] = torch.nan, torch.inf
    compiled = check(model, [x, skip], "cuda", torch.float16)
    assert tactics(compiled) == BRIDGED
    inputs = place(inputs_for(model, rows), "cuda", torch.float16)
    assert torch.equal(compiled(*inputs)[1], compiled(*inputs)[1])


@pytest.mark.gpu
def test_a_convolution_measures_its_pixels():
    def forward(m, x):
        return m.second(m.norm(m.first(x).tanh().flatten(2).mT))

    layers = {"norm": nn.LayerNorm(384), "second": nn.Linear(384, 2304)}
    model = Parts(forward, first=nn.Conv2d(64, 384, 3, padding=1), **layers)
    x = randn(2, 64, 29, 37).to(memory_format=torch.channels_last)
    assert tactics(check(model, [x], "cuda", torch.float16))[-2:] == BRIDGED


@pytest.mark.gpu
def test_live_weights_are_not_folded():
    model = across_norm(768, 2304).cuda().half()
    inputs = place(inputs_for(model, 1024), "cuda", torch.float16)
    compiled = build(model, inputs, _live=list(model.parameters()))
    assert not set(BRIDGED) & set(tactics(compiled))
    assert_matches(compiled, model, inputs)
