"""Depthwise blocks of eight-bit integers, which every candidate must get exactly."""

import copy

import pytest
import torch
from support.harness import Parts, build, relative_error
from support.quantized import SIGNED, Grid, Layer, assert_exact, case, check_exact
from support.quantized_blocks import depthwise_block, mobile_network
from support.tuning import assert_all_right

import cupola


def tactics(compiled):
    return [kernel.tactic for kernel in compiled.report.kernels]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_seeded_blocks(seed):
    compiled = check_exact(*case(depthwise_block, seed), "cuda")
    assert ("inverted_residual" if seed % 4 else "depthwise") in tactics(compiled)


@pytest.mark.gpu
def test_every_candidate_is_right(tried):
    check_exact(*case(depthwise_block, 3), "cuda", optimization_level=1)
    candidates = tried()
    assert_all_right(candidates)
    assert {"depthwise", "inverted_residual"} <= {each["tactic"] for each in candidates}


@pytest.mark.gpu
def test_a_block_is_right_at_every_size():
    def forward(m, x):
        x = SIGNED.dequantize(x).movedim(-1, 1)
        y = m.project(Grid(zero=-128)(m.filter(Grid(zero=-7)(m.expand(x)))))
        return SIGNED.quantize(x + y).movedim(1, -1)

    filters = Layer(48, 1, 3, 3, padding=1, groups=48)
    model = Parts(forward, expand=Layer(48, 24, 1, 1), filter=filters, project=Layer(24, 48, 1, 1))
    spec = cupola.Input(
        min_shape=(0, 1, 1, 24),
        opt_shape=(2, 14, 14, 24),
        max_shape=(3, 40, 40, 24),
        dtype=torch.int8,
    )
    compiled = build(model.to("cuda"), [spec])
    assert tactics(compiled) == ["inverted_residual"]
    for shape in [(0, 3, 3), (1, 1, 1), (3, 9, 37)]:
        assert_exact(compiled, model.cpu(), [SIGNED.draw(*shape, 24)], "cuda")


@pytest.mark.gpu
def test_a_sum_of_bytes_is_not_taken_for_a_zero_point():
    def forward(m, x):
        return m.filter(SIGNED.dequantize(x + m.shift).movedim(-1, 1)).movedim(1, -1)

    shift = torch.nn.Buffer(torch.tensor(50, dtype=torch.int8))
    model = Parts(forward, filter=Layer(16, 1, 3, 3, padding=1, groups=16), shift=shift)
    check_exact(model, [SIGNED.draw(1, 6, 6, 16)], "cuda")


@pytest.fixture(scope="module")
def mobile():
    pytest.importorskip("torchao")
    return mobile_network()


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_pt2e_blocks_are_fused(target, mobile):
    model, x = mobile
    kernels = build(model, [x], target=target).report.kernels
    assert {kernel.arithmetic for kernel in kernels if "convolution" in kernel.ops} == {"i8"}
    assert [kernel.tactic for kernel in kernels].count("inverted_residual") == 4


@pytest.mark.gpu
def test_pt2e_blocks_are_right(mobile):
    model, x = mobile
    expected = model(x)
    compiled = build(copy.deepcopy(model).to("cuda"), [x.cuda()])
    assert relative_error(compiled(x.cuda()), expected) < 0.03


@pytest.mark.gpu
def test_pt2e_blocks_with_exact_scales_agree_with_the_cpu():
    pytest.importorskip("torchao")
    model, x = mobile_network(exact=True)
    on_cpu = build(model, [x])
    on_gpu = build(model.to("cuda"), [x.cuda()])
    assert tactics(on_gpu).count("inverted_residual") == 4
    for each in [x, *torch.randn(20, *x.shape)]:
        assert relative_error(on_gpu(each.cuda()), on_cpu(each)) < 1e-6
