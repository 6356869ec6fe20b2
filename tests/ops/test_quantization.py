"""Each toolkit's ops for quantising, against eager's bits."""

import pytest
import torch
from support import modelopt
from support.harness import Function, build
from support.quantized import check_exact, ops
from torch import randn

import cupola

INFINITIES = torch.tensor([torch.inf, -torch.inf, 1e30, -1e30, -0.0])
RANGES = [
    (0, -128, 127, torch.int8),
    (-128, -128, 127, torch.int8),
    (5, -127, 127, torch.int8),
    (128, 0, 255, torch.uint8),
    (77, 0, 255, torch.uint8),
    (64, 0, 127, torch.uint8),
    (3, -4000, 4000, torch.int16),
]


def samples(scale):
    """Every tie, and some values in between."""
    ties = torch.arange(-600, 600) / 2 * scale
    return torch.cat([ties, randn(195) * 100 * scale, INFINITIES]).view(-1, 8)


def check(function, inputs, device):
    check_exact(Function(function), inputs, device)


@pytest.mark.parametrize("scale", [1 / 16, 0.0371])
def test_per_tensor(scale, device):
    def quantize(x):
        arguments = [(scale, *each) for each in RANGES]
        integers = [ops.quantize_per_tensor(x, *each) for each in arguments]
        pairs = zip(integers, arguments, strict=True)
        return integers, [ops.dequantize_per_tensor(q, *each) for q, each in pairs]

    check(quantize, [samples(scale)], device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bits(dtype, device):
    def quantize(x):
        q = ops.quantize_per_tensor(x, 0.0371, 5, -128, 127, torch.int8)
        return q, ops.dequantize_per_tensor(q, 0.0371, 5, -128, 127, torch.int8, out_dtype=dtype)

    check(quantize, [samples(0.0371).to(dtype)], device)


def test_per_channel(device):
    def quantize(x, scales, zeros):
        q = ops.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
        return q, [
            ops.dequantize_per_channel(q, scales, points, 1, -128, 127, torch.int8)
            for points in (zeros, None)
        ]

    check(quantize, [samples(0.02), torch.rand(8) / 20, torch.randint(-9, 9, [8])], device)


def test_groups(device):
    def quantize(x, scales, zeros):
        q = ops.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 16)
        return q, ops.dequantize_per_channel_group(
            q, scales, zeros, -8, 7, torch.int8, 16, torch.float32
        )

    check(quantize, [randn(5, 48), torch.rand(5, 3), torch.randint(-3, 3, [5, 3])], device)


@pytest.mark.parametrize("shift", [0, 9, -9])
def test_scales_chosen_in_the_call(shift, device):
    def quantize(x):
        results = []
        for choose in (ops.choose_qparams, ops.choose_qparams_symmetric):
            scale, zero = choose.tensor(x, 0, 255, 1e-7, torch.uint8)
            q = ops.quantize_per_tensor.tensor(x, scale, zero, 0, 255, torch.uint8)
            results.append(ops.dequantize_per_tensor.tensor(q, scale, zero, 0, 255, torch.uint8))
        scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        q = ops.quantize_per_token(x, scales, zeros, -128, 127, torch.int8)
        rows = ops.dequantize_per_token(q, scales, zeros, -128, 127, torch.int8, torch.float32)
        return results, rows

    check(quantize, [randn(2, 5, 40) + shift], device)


@pytest.mark.parametrize("decomposed", [False, True])
def test_fake_quantize(decomposed, device):
    def quantize(x, scales, zeros):
        return (
            [torch.fake_quantize_per_tensor_affine(x, 0.0371, *each[:3]) for each in RANGES],
            torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127),
        )

    x = samples(0.0371)
    x[x.abs() > 1e9], x[0, 0] = 1e9, torch.nan
    inputs = x, torch.rand(8) / 20, torch.randint(0, 9, [8], dtype=torch.int32)
    program = torch.export.export(Function(quantize), tuple(x.to(device) for x in inputs))
    compiled = build(program.run_decompositions() if decomposed else program, None)
    actual = compiled(*(x.to(device) for x in inputs))
    torch.testing.assert_close(actual, quantize(*inputs), rtol=0, atol=0, check_device=False)


def test_int8pack_mm(device):
    weight = torch.randint(-128, 128, (24, 64), dtype=torch.int8)
    x, scales = torch.randint(-9, 9, (5, 64)).float(), 2.0 ** torch.randint(-9, 0, [24])
    check(torch._weight_int8pack_mm, [x, weight, scales], device)


def test_modelopt(device):
    def quantize(x, amax):
        forms = [
            (8, 0, False, False),
            (8, 0, False, True),
            (8, 0, True, False),
            (4, 0, False, False),
        ]
        return [modelopt.op(x, each, *form) for form in forms for each in (amax, amax[1])]

    x, amax = samples(0.02)[:-1], torch.rand(8) * 3
    amax[0] = 0
    compiled = build(Function(quantize), [x.to(device), amax.to(device)])
    actual = compiled(x.to(device), amax.to(device))
    torch.testing.assert_close(actual, quantize(x, amax), rtol=3e-7, atol=0, check_device=False)


def test_modelopt_fp8(device):
    def quantize(x, amax):
        return [modelopt.fp8(x, each) for each in (amax, amax[1])]

    x, amax = samples(0.02), torch.rand(8) * 3
    x[0, 1], amax[0] = torch.nan, 0
    check(quantize, [x, amax], device)


def test_modelopt_s_other_floats_are_refused_by_name():
    model = Function(lambda x, amax: modelopt.op(x, amax, 8, 5, False, False))
    with pytest.raises(cupola.UnsupportedError, match="other than E4M3"):
        build(model, [randn(4), torch.tensor(1.0)])


def test_an_integer_product_that_names_its_result_s_dtype():
    def product(a, b):
        return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(24, 32), (32, 16)])
    assert torch.equal(build(Function(product), [a, b])(a, b), a.int() @ b.int())
