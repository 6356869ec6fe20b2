"""The products of mixtures of experts, at seeded random shapes, and the ops that route to them."""

import io
import math
import random

import pytest
import torch
from support.harness import (
    FLOATS,
    Function,
    Parts,
    assert_matches,
    build,
    check,
    place,
    relative_error,
)
from support.language_models import tiny
from support.tuning import assert_all_right
from torch import nn
from torch.export import Dim

import cupola


def picked(x, stack, ids):
    return torch.bmm(stack[ids], x[..., None])[..., 0]


def experts(function, *shape):
    return Parts(function, stack=nn.Parameter(torch.randn(shape) / math.sqrt(shape[-1]), False))


def products_in(compiled):
    ops = [op for kernel in compiled.report.kernels for op in kernel.ops]
    return ops.count("routed"), ops.count("matmul")


def skewed(rows, count):
    """Ids that favour the first experts, and leave out the second."""
    ids = (torch.rand(rows) ** 3 * count).long()
    return ids.where(ids != 1, count - 1)


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_and_layout(device, seed):
    rng = random.Random(seed)
    dtype = [torch.bfloat16, torch.float16, torch.bfloat16, torch.float32][seed // 2]
    count, rows = rng.randint(2, 9), rng.randint(*[(1, 32), (33, 200)][seed % 2])
    columns, depth = (rng.choice([1, 8, 8]) * rng.randint(1, 40) for _ in range(2))

    def both_ways(x, stack, turned, ids):
        return picked(x, stack, ids), torch.bmm(x[:, None], turned[ids]).relu() + x[:, :1, None]

    inputs = [torch.randn(rows, depth), torch.randn(count, columns, depth)]
    inputs += [torch.randn(count, depth, columns), skewed(rows, count)]
    assert products_in(check(both_ways, inputs, device, dtype)) == (2, 0)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_float32_in_a_narrower_precision(device, precision):
    model = experts(lambda model, x, ids: picked(x, model.stack, ids), 5, 24, 72)
    model, inputs = model.to(device), place((torch.randn(50, 72), skewed(50, 5)), device)
    error = relative_error(build(model, inputs, precision=precision)(*inputs), model(*inputs))
    assert error < {"tf32": 1e-3, "bf16": 1e-2}[precision]


def test_several_experts_for_a_token_as_an_einsum(device):
    model = experts(lambda m, x, ids: torch.einsum("ti,taoi->tao", x, m.stack[ids]), 6, 40, 64)
    for tokens in (1, 3):
        inputs = torch.randn(tokens, 64), torch.randint(-6, 6, (tokens, 2))
        assert products_in(check(model, inputs, device, torch.float16)) == (1, 0)


def test_other_gathers_stay_products():
    def others(x, stack, ids):
        many_rows = torch.bmm(stack[ids], x[..., None].expand(-1, -1, 2))
        some_rows = torch.bmm(stack[ids][:, :4], x[..., None])
        return many_rows, some_rows, torch.bmm(stack[:, ids].transpose(0, 1), x[..., None])

    inputs = torch.randn(3, 8), torch.randn(8, 8, 8), torch.tensor([5, 0, 5])
    assert products_in(check(others, inputs, "cpu")) == (0, 3)


def test_any_number_of_rows(device):
    """The counts are either side of those at which the kernels change."""
    model = experts(lambda model, x, ids: picked(x, model.stack, ids), 3, 40, 48)
    model, dim = model.to(device, torch.float16), {0: Dim("rows", min=0, max=100_000)}

    def inputs(rows):
        return place((torch.randn(rows, 48), skewed(rows, 3)), device, torch.float16)

    compiled = build(model, inputs(4), dynamic_shapes=((dim, dim),))
    assert "routed" in {kernel.tactic for kernel in compiled.report.kernels}
    for rows in (0, 1, 17, 32, 33, 192, 193, 500):
        assert_matches(compiled, model, inputs(rows))


def test_nan_stays_with_its_expert_and_its_row(device):
    x, stack = torch.randn(40, 24), torch.randn(4, 20, 24)
    x[3, 5], stack[1], stack[2, 7, 23] = math.nan, math.nan, math.inf
    check(picked, [x, stack, skewed(40, 4)], device, torch.bfloat16)


@pytest.mark.parametrize("rows", [5, 50])
def test_an_id_out_of_range_is_reported(device, rows):
    inputs = torch.randn(rows, 16), torch.randn(3, 8, 16), skewed(rows, 3)
    x, stack, ids = inputs = place(inputs, device, torch.float16)
    compiled = build(Function(picked), inputs)
    wrong = ids.index_fill(0, ids.new_tensor([2]), 3)
    if device == "cuda":  # There a later call reports it.
        assert compiled(x, stack, wrong).isnan().all(1).tolist() == [i == 2 for i in range(rows)]
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(x, stack, wrong)


@pytest.mark.parametrize("dtype", FLOATS)
def test_groups_of_rows_with_empty_ones_and_rows_left_over(device, dtype):
    pytest.importorskip("transformers.integrations.moe")
    fallback = torch.ops.transformers.grouped_mm_fallback
    ends = torch.tensor([0, 3, 3, 40, 41, 41], dtype=torch.int32)
    inputs = torch.randn(45, 32), torch.randn(6, 32, 24), ends
    check(lambda *given: fallback(*given), inputs, device, dtype)


def test_pytorch_s_own_grouped_product(device):
    def grouped(x, stack, ends):
        return torch._grouped_mm(x, stack.mT, ends), torch._grouped_mm(x.view(4, 5, -1), stack.mT)

    ends = torch.tensor([2, 2, 19, 20], dtype=torch.int32)
    inputs = place((torch.randn(20, 32), torch.randn(4, 16, 32), ends), device, torch.bfloat16)
    ours = build(Function(grouped), inputs)(*inputs)
    x, stack, _ = place(inputs, device, torch.float32)
    ids = torch.tensor([0] * 2 + [2] * 17 + [3], device=device)
    expected = picked(x, stack, ids), x.view(4, 5, -1) @ stack.mT
    torch.testing.assert_close(ours, expected, rtol=1e-2, atol=1e-2, check_dtype=False)


def test_histograms(device):
    def counts(x, ids):
        ids = ids if ids.is_cuda else ids.float()  # Only CUDA counts integers.
        return x.histc(7, -1.5, 2), x.histc(1000, -1, 1), ids.histc(128, 0, 127)

    x = torch.cat([torch.randn(300), torch.tensor([-1.5, 2, 1, math.nan, math.inf, -math.inf])])
    check(counts, [x, torch.arange(-2, 131, dtype=torch.int32).repeat(2)], device, exact=True)


@pytest.mark.parametrize(("name", "form"), [("mixtral", "grouped_mm"), ("qwen3_moe", "batched_mm")])
def test_a_layer_of_transformers_is_one_engine_that_saves(device, name, form):
    pytest.importorskip("transformers")
    model = tiny(name).to(device)
    model.set_experts_implementation(form)
    layer, file = model.model.layers[0].mlp, io.BytesIO()
    example, shapes = torch.randn(1, 9, 32, device=device), [{1: Dim("tokens", min=1, max=300)}]
    compiled = build(layer, [example], dynamic_shapes=shapes, precision="fp32", verify=True)
    assert products_in(compiled)[0] == 2
    cupola.save(compiled, file)
    file.seek(0)
    loaded = cupola.load(file)
    for tokens in (1, 9, 100):  # One token leaves most experts empty.
        x = torch.randn(1, tokens, 32, device=device)
        torch.testing.assert_close(loaded(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "share", "most"), [("int8", 0.55, 0.02), ("int4-weights", 0.32, 0.2)]
)
def test_quantised_experts_stay_narrow(device, mode, share, most):
    def grouped(model, x, ends):
        return torch._grouped_mm(x, model.stack.mT, ends)

    model = experts(grouped, 4, 72, 256).to(device, torch.bfloat16)
    ends = torch.tensor([2, 2, 39, 40], dtype=torch.int32)
    inputs = place((torch.randn(40, 256), ends), device, torch.bfloat16)
    compiled = build(model, inputs, quantize=mode, max_error=None, verify=True)
    (layer,) = compiled.report.quantization.layers
    assert (layer.weights, layer.activations) == (mode[:4], None)
    assert compiled.report.memory.weights < share * model.stack.nbytes
    assert 2e-3 < relative_error(compiled(*inputs), model(*inputs)) < most


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [6, 100, 500])
def test_every_candidate_is_right(tried, rows):
    model = experts(lambda model, x, ids: picked(x, model.stack, ids).tanh(), 4, 136, 328)
    inputs = torch.randn(rows, 328), skewed(rows, 4)
    check(model, inputs, "cuda", torch.bfloat16, optimization_level=3)
    assert_all_right(candidates := tried())
    assert "routed" in {each["tactic"] for each in candidates}


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_the_chosen_weights_are_never_copied(target):
    def layer(model, x, ids):
        return picked(x.repeat_interleave(2, 0), model.stack, ids.flatten())

    model = experts(layer, 8, 256, 512).half()
    compiled = build(model, [torch.randn(3, 512).half(), torch.randint(8, (3, 2))], target=target)
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["routed"]
    assert compiled.report.memory.weights == model.stack.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_every_tiling_for_many_rows_is_right(seed, tried):
    """Blocks take several tiles each. The weights lie either way round, or are computed."""
    rng = random.Random(seed)
    count, rows = rng.randint(2, 9), rng.randint(6000, 9000)
    columns, depth = [200, 264, 136, 520, 520, 263][seed], rng.choice([40, 72, 136])
    stack = torch.randn(count, columns, depth)
    form = ["plain", "turned", "negated", "plain", "turned", "plain"][seed]

    def product(x, stack, ids):
        stack = {"plain": stack, "turned": stack.mT, "negated": -stack}[form]
        return picked(x, stack, ids) + x[:, :1]

    stack = stack.mT.contiguous() if form == "turned" else stack
    inputs = [torch.randn(rows, depth), stack, skewed(rows, count)]
    check(product, inputs, "cuda", [torch.bfloat16, torch.half][seed % 2], optimization_level=4)
    assert_all_right(tried())


@pytest.mark.parametrize("usual", [4, 3000])
def test_many_rows_with_an_id_out_of_range(device, usual):
    model = experts(lambda model, x, ids: picked(x, model.stack, ids), 3, 264, 136)
    model, dim = model.to(device, torch.float16), {0: Dim("rows", min=0, max=100_000)}

    def inputs(rows):
        return place((torch.randn(rows, 136), skewed(rows, 3)), device, torch.float16)

    compiled = build(model, inputs(usual), dynamic_shapes=((dim, dim),))
    for rows in (0, 5, 33, 3000):
        assert_matches(compiled, model, inputs(rows))
    x, ids = inputs(3000)
    ids[77] = 3
    if device == "cuda":
        assert compiled(x, ids).isnan().any(1).nonzero().tolist() == [[77]]
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(x, ids)


def test_more_experts_than_a_block_counts_at_once(device):
    ids = torch.cat([torch.randint(9000, [200]), torch.tensor([0, 4095, 4096, 8999] * 20)])
    check(picked, [torch.randn(280, 16), torch.randn(9000, 8, 16), ids], device, torch.half)
