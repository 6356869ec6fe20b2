"""Products of a few rows, with the norm before them and the rotation and cache write after them."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.few_rows import Narrow, Step, norm, turn_halves
from support.harness import Parts, assert_matches, build, check, place, relative_error
from support.tuning import assert_all_right
from torch import nn, randn
from torch.export import Dim

import cupola

HALVES = [torch.float16, torch.bfloat16]
LAYER = ["gemv", "attention", "gemv", "gemv", "gemv"]
FORMATS = [
    {"kind": "i8"},
    {"kind": "u8", "group": 32, "zero": True},
    {"kind": "e4m3"},
    {"kind": "e5m2", "group": 256},
    {"kind": "u4", "group": 64, "offset": True},
    {"kind": "u4", "group": 128, "zero": True},
    {"kind": "i4", "group": 512},
    {"kind": "i4", "group": 32, "zero": True, "offset": True},
]


def tactics(compiled):
    return [kernel.tactic for kernel in compiled.report.kernels]


def products_in(compiled):
    return sum(each.tactic == "gemv" and "matmul" in each.ops for each in compiled.report.kernels)


@pytest.mark.parametrize(
    ("style", "target"), [("llama", "sm_90"), ("gpt", "sm_80"), ("fused", "sm_89")]
)
def test_a_layer_is_five_kernels(style, target):
    model = Step(style, layers=2).bfloat16()
    compiled = build(model, place(model.inputs(2), "cpu", torch.bfloat16), target=target)
    assert tactics(compiled)[1:] == LAYER * 2


@pytest.mark.parametrize(
    ("style", "depth", "target", "apart"),
    [
        ("qwen", 128, "sm_90", []),
        ("gemma", 256, "sm_90", []),
        ("qwen", 64, "sm_80", []),
        ("gemma", 128, "sm_80", ["side_by_side"]),
    ],
)
def test_the_norms_of_heads_join_if_a_cluster_holds_a_head(style, depth, target, apart):
    model = Step(style, layers=2, depth=depth).bfloat16()
    compiled = build(model, place(model.inputs(2), "cpu", torch.bfloat16), target=target)
    layer = ["gemv", *apart, *LAYER[1:]]
    assert tactics(compiled)[: 1 + 2 * len(layer)] == ["side_by_side", *layer, *layer]


def heads_of(x, depth=64):
    return x.unflatten(-1, (-1, depth))


def scale_of(x):
    return (x.float().square().mean(-1, True) + 1e-5).rsqrt().to(x.dtype)


OF_OWN_HEADS = {
    "plain": lambda x: F.rms_norm(heads_of(x), [64]),
    "narrow": lambda x: F.rms_norm(heads_of(x, 16), [16]),
    "wide": lambda x: F.rms_norm(heads_of(x, 512), [512]),
    "beside its input": lambda x: (F.rms_norm(heads_of(x), [64]), x.relu()),
    "strided": lambda x: F.rms_norm(heads_of(x, 8).transpose(-1, -2), [128]),
}
OF_OTHER_LINES = {
    "another head's": lambda x: heads_of(x) * scale_of(heads_of(x)).flip(1),
    "another row's": lambda x: heads_of(x) * scale_of(heads_of(x)).flip(0),
    "other columns'": lambda x: heads_of(x[:, :512]) * scale_of(heads_of(x[:, 512:])),
    "straddling": lambda x: heads_of(x[:, :512]) * scale_of(heads_of(x[:, 32:544])),
    "of half a head": lambda x: heads_of(x) * scale_of(heads_of(x)[..., :32]),
    "padded": lambda x: heads_of(x) * F.pad(scale_of(heads_of(x))[:, :8], (0, 0, 0, 8)),
    "of two rows": lambda x: F.rms_norm(x[:, :128].reshape(-1, 256), [256]),
    "after a gate": lambda x: F.rms_norm(heads_of(x.relu()), [64]),
    "two widths": lambda x: [
        F.rms_norm(heads_of(y, n), [n]) for y, n in zip(x.chunk(2, 1), (32, 64), strict=True)
    ],
}
AFTER_A_LAYER = OF_OWN_HEADS | OF_OTHER_LINES


def layer_and(name):
    model = Parts(lambda m, x: AFTER_A_LAYER[name](m.layer(x)), layer=nn.Linear(512, 1024, False))
    return model.half(), [randn(4, 512).half()]


@pytest.mark.parametrize("name", AFTER_A_LAYER)
def test_only_the_norm_of_a_results_own_head_joins(name):
    kernels = build(*layer_and(name), target="sm_90").report.kernels
    assert (len(kernels) == 1) == (name in OF_OWN_HEADS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OF_OWN_HEADS)
def test_norms_of_heads_match_eager(name):
    check(*layer_and(name), "cuda")


def test_unbounded_rows_compile():
    model = nn.Sequential(norm(512), Narrow(512, 256, kind="i4", group=64)).half()
    shapes = ({0: Dim("rows")},)
    compiled = build(model, [randn(2, 512).half()], target="sm_80", dynamic_shapes=shapes)
    assert tactics(compiled) == ["gemv"]


def counted_step(layers):
    """Each layer counts its own tokens, as those of transformers' static cache do."""

    def forward(self, x, lengths, caches):
        mask = (torch.arange(24, device=x.device) <= lengths[0])[None, None, None]
        for i, block in enumerate(self.step.blocks):
            position = torch.arange(1, device=x.device) + lengths[i]
            lengths[i].add_(1)
            x = block(x, *caches[2 * i : 2 * i + 2], position, mask, None)
        return x

    model = Parts(forward, step=Step("gpt", layers))
    x, _, caches = model.step.inputs(1)
    return model, (x, [torch.tensor(3) for _ in range(layers)], caches)


@pytest.mark.gpu
def test_the_counters_of_the_layers_share_the_last_kernel():
    model, inputs = counted_step(3)
    model, inputs = model.to("cuda", torch.float16), place(inputs, "cuda", torch.float16)
    compiled, eager = build(model, inputs), copy.deepcopy(inputs)
    assert tactics(compiled)[1:] == [*LAYER * 3, "side_by_side"]
    for _ in range(3):
        assert relative_error(compiled(*inputs), model(*eager)) < 0.01
    assert [int(length) for length in inputs[1]] == [6] * 3


def assert_step_matches(compiled, model, inputs):
    """The caches too, of which only one place may change."""
    eager = copy.deepcopy(inputs)
    model(*eager)
    assert_matches(lambda *given: compiled(*copy.deepcopy(given)), model, copy.deepcopy(inputs))
    compiled(*inputs)
    others = torch.arange(inputs[2][0].shape[2]) != inputs[1].cpu()
    for ours, theirs in zip(inputs[2], eager[2], strict=True):
        assert torch.equal(ours[:, :, others], theirs[:, :, others])
        assert relative_error(ours[:, :, ~others], theirs[:, :, ~others]) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("style", "batch", "depth"),
    [
        ("llama", 1, 64),
        ("gpt", 3, 64),
        ("fused", 16, 64),
        ("qwen", 2, 128),
        ("gemma", 9, 256),
        ("qwen", 32, 64),
        ("qwen", 5, 96),
    ],
)
def test_a_step_matches_eager(style, batch, depth):
    dtype = HALVES[batch % 2]
    model = Step(style, depth=depth).to("cuda", dtype)
    inputs = place(model.inputs(batch), "cuda", dtype)
    compiled = build(model, inputs)
    assert products_in(compiled) == 4
    assert_step_matches(compiled, model, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("style", ["llama", "qwen"])
def test_a_dynamic_batch_may_outgrow_a_block_and_the_bits_repeat(style):
    model = Step(style).to("cuda", torch.float16)
    batch = {0: Dim("batch", min=1, max=40)}
    example = place(model.inputs(2), "cuda", torch.float16)
    compiled = build(model, example, dynamic_shapes=(batch, None, [batch, batch]))
    assert products_in(compiled) == 4
    for size in (1, 16, 35):
        inputs = place(model.inputs(size, position=size % 24), "cuda", torch.float16)
        assert_step_matches(compiled, model, inputs)
        assert torch.equal(compiled(*inputs), compiled(*inputs))


@pytest.mark.gpu
def test_a_position_past_the_cache_writes_nothing_and_is_reported():
    model = Step("llama").to("cuda", torch.float16)
    x, position, caches = place(model.inputs(1), "cuda", torch.float16)
    compiled = build(model, (x, position, caches))
    before = copy.deepcopy(caches)
    with pytest.raises(cupola.InputError):
        [compiled(x, position + 19, caches).cpu() for _ in range(2)]
    assert all(map(torch.equal, caches, before))


@pytest.mark.gpu
@pytest.mark.parametrize("style", ["llama", "qwen"])
def test_kernels_that_start_far_ahead_see_no_old_buffer_or_state(style):
    """All their blocks fit the GPU at once, and they take turns at a few buffers. A module's first
    call overlaps nothing, so it gives the right bits."""
    model = Step(style, layers=4).to("cuda", torch.float16)
    calls = [place(model.inputs(3, position, 600), "cuda", torch.float16) for position in (5, 590)]
    modules = [build(model, inputs) for inputs in calls]
    expected = [first(*copy.deepcopy(inputs)) for first, inputs in zip(modules, calls, strict=True)]
    results = [modules[0](*copy.deepcopy(calls[turn % 2])) for turn in range(200)]
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.gpu
def test_live_weights_are_read_where_they_lie_and_after_each_change():
    model = nn.Sequential(norm(512), nn.Linear(512, 512), norm(512), nn.Linear(512, 640))
    model = model.requires_grad_(False).to("cuda", torch.float16)
    compiled = torch.compile(model, backend="cupola", options={"optimization_level": 0})
    x = randn(2, 512).to("cuda", torch.float16)
    for _ in range(4):
        for parameter in model.parameters():
            parameter.copy_(parameter.flip(0))
        assert_matches(compiled, model, (x,))


def random_layer(seed):
    """With a norm or none, a residual or a gate, and sizes that fill neither pieces nor tiles."""
    draw = random.Random(seed)
    depth, width = 8 * draw.randint(100, 400), draw.randint(170, 300)
    rows = [1, 7, 12, 32][seed % 4]
    before = [nn.Identity(), norm(depth), norm(depth, nn.LayerNorm)][seed % 3]

    def forward(self, x, y):
        x = self.before(x)
        return self.first(x).tanh() * self.second(x) if seed % 2 else self.first(x).relu() + y

    layers = {"first": nn.Linear(depth, width), "second": nn.Linear(depth, width, bias=False)}
    return Parts(forward, before=before, **layers), (randn(rows, depth), randn(rows, width))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_every_candidate_is_right(seed, tried):
    check(*random_layer(seed), "cuda", HALVES[seed // 2], optimization_level=2)
    assert_all_right([candidate for candidate in tried() if candidate["tactic"] == "gemv"])


@pytest.mark.gpu
@pytest.mark.parametrize("linear", [nn.Linear, Narrow])
def test_every_candidate_that_norms_heads_is_right(linear, tried):
    model = Parts(
        lambda m, x: turn_halves(m.norm(heads_of(m.layer(x))), 0.6, 0.8),
        layer=linear(512, 320, False),
        norm=norm(64),
    )
    check(model, [randn(11, 512)], "cuda", torch.bfloat16, optimization_level=4)
    ours = [candidate for candidate in tried() if candidate["tactic"] == "gemv"]
    assert any(candidate["config"]["cluster"] > 1 for candidate in ours)
    assert_all_right(ours)


@pytest.mark.gpu
def test_a_nan_or_an_infinity_stays_in_its_row():
    x = randn(5, 1000)
    x[1, 999], x[3, 0] = math.nan, math.inf
    assert tactics(check(nn.Linear(1000, 200), [x], "cuda", torch.float16)) == ["gemv"]


@pytest.mark.gpu
def test_a_sum_is_rounded_after_its_bias_and_before_a_cast():
    def forward(self, x):
        return self.biased(x), self.plain(x).float()

    model = Parts(forward, biased=nn.Linear(512, 256), plain=nn.Linear(512, 256, bias=False))
    model.requires_grad_(False).biased.weight.fill_(160)
    model.biased.bias.fill_(-40960)
    x = torch.ones(1, 512).to("cuda", torch.float16)
    compiled = build(model.to("cuda", torch.float16), [x])
    assert tactics(compiled) == ["gemv"]
    biased, plain = compiled(x)
    assert biased.eq(40960).all() and torch.equal(plain, plain.half().float())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_narrow_weights_are_widened_in_the_kernel(seed):
    draw, format, dtype = random.Random(seed), FORMATS[seed], HALVES[seed % 2]
    depth = format.get("group", 16) * (draw.randint(1200, 2800) // format.get("group", 16))
    model = Narrow(depth, draw.randint(130, 200), bias=True, **format)
    if dtype == torch.bfloat16:
        model = nn.Sequential(norm(depth), model)
    compiled = check(model, [randn(draw.choice([1, 5, 11]), depth)], "cuda", dtype)
    assert set(tactics(compiled)) == {"gemv"}
    assert compiled.report.memory.weights < depth * 200 * (
        0.8 if format["kind"] in ("i4", "u4") else 1.3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("kind", ["i8", "u8", "e4m3", "e5m2"])
def test_every_byte_is_widened_exactly(kind, dtype):
    """Each row has one of the 256, in one of the four places of a word."""
    model = Narrow(256, 1024, kind=kind)
    model.scale.fill_(1)
    rows = torch.arange(1024)
    model.stored.view(torch.uint8).zero_()[rows, rows // 256] = (rows % 256).byte()
    compiled = check(model, [torch.ones(1, 256)], "cuda", dtype, exact=True)
    assert tactics(compiled) == ["gemv"]
