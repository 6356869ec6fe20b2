"""Attention on queries, keys and values that are quantised, and perhaps its weights too."""

import random

import pytest
import torch
from support import modelopt
from support.attention import attend, plain_reference  # noqa: F401
from support.harness import Parts, build, check, place, relative_error
from support.quantized import GRIDS, SIGNED, Grid, Layer, case, check_exact
from support.tuning import assert_all_right
from torch import nn


def ops_of(compiled):
    return [kernel.ops for kernel in compiled.report.kernels]


def drawn(seed):
    """The seed chooses among literal scales, tensors of one scale, and scales for each head."""
    draw = random.Random(seed)
    grids = [draw.choice(GRIDS) for _ in range(3)]
    heads, groups = draw.choice([(2, 2), (4, 2)])
    queries, keys = draw.choice([(1, 600), (50, 50), (70, 197), (130, 9)])
    depth, width = draw.choice([(64, 64), (32, 32), (40, 24), (128, 80)])
    shapes = [(heads, queries, depth), (groups, keys, depth), (groups, keys, width)]
    masking = draw.choice(["none", "none", "causal", "mask", "bias"])
    scales = [torch.rand([n, 1, 1] if seed % 3 == 2 else []) / 100 + 0.01 for n, _, _ in shapes]

    def forward(m, query, key, value, mask):
        operands = (
            (x.to(own.dtype) - grid.zero) * (own if seed % 3 else 0.013)
            for x, grid, own in zip((query, key, value), grids, m.scales, strict=True)
        )
        given = {"mask": mask > -1, "bias": mask}.get(masking)
        return attend(*operands, given, is_causal=masking == "causal", enable_gqa=True)

    inputs = [grid.draw(1, *shape) for grid, shape in zip(grids, shapes, strict=True)]
    return Parts(forward, scales=nn.ParameterList(scales)), [*inputs, torch.randn(queries, keys)]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 2, 4, 5, 7])
def test_every_candidate_is_right(seed, tried):
    dtype = [torch.float16, torch.float32, torch.bfloat16][seed // 3]
    check(*case(drawn, seed), "cuda", dtype, optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert "mma" in {each["config"].get("form") for each in candidates}


@pytest.mark.gpu
def test_the_ends_of_the_ranges():
    """The products are then too large for the quick way to floats."""

    def forward(_, query, key):
        query, key = (query.float() - 255) / 4096, (key.float() - 127) / 64
        return attend(query, key, key)

    query = torch.randint(0, 3, (1, 1, 20, 256), dtype=torch.uint8)
    key = torch.randint(-128, -120, (1, 1, 40, 256), dtype=torch.int8)
    check(Parts(forward), [query, key], "cuda")


@pytest.mark.parametrize("target", ["sm_75", "sm_89"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_bytes_are_read_as_they_lie(target, dtype):
    grid = Grid(zero=-7)
    model = Parts(lambda _, *heads: attend(*(grid.dequantize(x).to(dtype) for x in heads)))
    compiled = build(model, [grid.draw(2, 8, 197, 64) for _ in range(3)], target=target)
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["attention"]


def heads_of(x):
    """As timm's blocks take them from one layer's result."""
    return x.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4).unbind()


@pytest.mark.parametrize("zeros", [(0, 0, 0), (3, -7, 5), (0, 3, 0)])
def test_the_slices_of_a_layer_keep_their_own_scales(zeros, device):
    grids = [Grid(2.0**power, zero) for power, zero in zip((-4, -5, -6), zeros, strict=True)]

    def forward(m, x):
        heads = heads_of(m.layer(SIGNED.dequantize(x)))
        return [grid.quantize(each) for grid, each in zip(grids, heads, strict=True)]

    compiled = check_exact(Parts(forward, layer=Layer(192, 64)), [SIGNED.draw(2, 9, 64)], device)
    is_whole = ["matmul" in ops for ops in ops_of(compiled) if "quantize" in ops] == [True]
    assert is_whole == (zeros != (0, 3, 0))


class Recipe(nn.Module):
    """A block's attention as ModelOpt quantises a ViT."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 192), nn.Linear(64, 64)
        self.peaks = nn.Buffer(torch.tensor([4, 2.1, 2.2, 2.3, 0.5]))

    def linear(self, layer, x, peak):
        weight = modelopt.int8(layer.weight, layer.weight.abs().amax(1, keepdim=True))
        return nn.functional.linear(modelopt.int8(x, peak), weight, layer.bias)

    def forward(self, x):
        heads = heads_of(self.linear(self.first, x, self.peaks[0]))
        y = attend(*map(modelopt.int8, heads, self.peaks[1:4]))
        return self.linear(self.last, y.transpose(1, 2).flatten(2), self.peaks[4])


@torch.no_grad()
def test_modelopts_recipe_passes_nans_on(device):
    model, x = Recipe().eval(), torch.randn(3, 40, 64)
    x[1, 7, 5] = torch.nan
    expected = model(x)
    actual = build(model.to(device), [x.to(device)])(x.to(device)).cpu()
    assert actual[1].isnan().all()
    assert relative_error(actual[::2], expected[::2]) < 2e-3


def test_modelopts_recipe_stores_only_bytes_between_its_layers():
    compiled = build(Recipe().eval().half(), [torch.randn(8, 197, 64).half()], target="sm_75")
    first, middle, _ = (ops for ops in ops_of(compiled) if {"matmul", "attention"} & {*ops})
    assert (first[-1], middle[-1]) == ("quantize", "quantize")
    assert not any(
        "mul" in ops for ops in ops_of(compiled)[1:] if "matmul" not in ops and ops != middle
    )


def with_quantized_weights(weights, operands):
    def forward(_, query, key, value, shown):
        query, key, value = map(operands, (query, key, value))
        scores = (query @ key.mT / 8).masked_fill(~shown, -1e4)
        return weights(scores.softmax(-1)) @ value

    inputs = [torch.randn(1, 2, length, 32) for length in (70, 150, 150)]
    return Parts(forward), [*inputs, torch.rand(150) > 0.2]


@pytest.mark.parametrize(
    ("weights", "operands"),
    [
        (Grid(0.0003, 0, torch.uint8), Grid(0.02, 125, torch.uint8)),
        (Grid(0.0001, -128), Grid(0.03)),  # Many weights are clamped.
        (Grid(1 / 127), lambda x: x),
    ],
)
def test_quantized_weights_are_rounded_as_in_eager(weights, operands, device, tried):
    model, inputs = with_quantized_weights(weights, operands)
    compiled = build(model, place(inputs, device), optimization_level=1)
    assert sum("attention" in ops for ops in ops_of(compiled)) == 1
    actual = compiled(*place(inputs, device)).cpu()
    # A weight that lies next to a tie may move its row.
    rows_agree = torch.isclose(actual, model(*inputs), atol=1e-5).all(-1)
    assert rows_agree.float().mean() > 0.95
    if device == "cuda":
        assert_all_right(tried())


def test_weights_with_two_scales_are_left_alone():
    def weights(x):
        return Grid(0.02).dequantize(Grid(0.01).quantize(x))

    model, inputs = with_quantized_weights(weights, Grid())
    assert not any("attention" in ops for ops in ops_of(build(model, inputs)))
