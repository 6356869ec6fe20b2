"""Casts to and from FP8, what moves it, and PyTorch's products of it and of four bits."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, Parts, build, place, relative_error
from torch import nn, randn

import cupola

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BOTH = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


def every(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def whole(*shape, dtype=E4M3):
    """Small enough that even tensor cores sum their products exactly."""
    return torch.randint(-4, 5, shape).to(dtype)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = ours.cpu().double(), theirs.double()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(ours.nan_to_num().signbit(), theirs.nan_to_num().signbit())


def check(function, inputs, device):
    compiled = build(Function(function), place(inputs, device))
    assert_same(compiled(*place(inputs, device)), function(*inputs))


@BOTH
def test_casts(dtype, device):
    def cast(x, q, integers):
        most = torch.finfo(dtype).max
        narrow = [each.to(dtype) for each in (x, x.half(), x.clamp(-most, most), integers)]
        wide = [q.to(each) for each in (torch.float32, torch.bfloat16, torch.bool, E4M3, E5M2)]
        return *narrow, *wide, x.to(dtype).float() * 3

    values = every(dtype).float()
    ties = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([464, 465, 480, 61439, 61440, 1e30, torch.inf, 1e-30])
    near = [ties.nextafter(ties * factor) for factor in (0, 2)]
    x = torch.cat([values, ties, *near, beyond, -beyond])
    check(cast, [x, every(dtype), torch.arange(-128, 128, dtype=torch.int8)], device)


@BOTH
def test_what_only_moves_it(dtype, device):
    def move(q, ids):
        filled = torch.full((2, 16), 0.3, dtype=dtype, device=q.device)
        return torch.cat([q.T[1:], filled]), q[ids], q.isnan(), q.index_put((ids,), filled)

    check(move, [every(dtype).view(16, 16), torch.tensor([3, 15])], device)


def test_arithmetic_is_left_to_pytorch():
    model, q = Function(lambda q: q.abs().float() + 1), whole(8)
    with pytest.raises(cupola.UnsupportedError, match="arithmetic in FP8"):
        build(model, [q])
    assert torch.equal(build(model, [q], fallback=True)(q), model(q))


def test_calls_of_any_size_are_verified_with_state_in_fp8(device):
    def forward(m, q, places):
        m.cache[places] = q
        return (m.cache.float().sum(0) * q.float()).to(E5M2)

    model = Parts(forward, cache=nn.Buffer(whole(16, 8))).to(device)
    inputs = whole(3, 8).to(device), torch.tensor([1, 5, 2], device=device)
    rows = {0: torch.export.Dim("rows", min=1, max=3)}
    compiled = build(model, inputs, dynamic_shapes=[(rows, rows)], verify=True)
    assert_same([compiled(*inputs)], [model(*inputs).cpu()])


def scaled(version, a, b, a_scales, b_scales, bias, dtype):
    if version == 1:
        return torch._scaled_mm(a, b.T, a_scales, b_scales, bias, out_dtype=dtype)
    recipe = F.ScalingType.RowWise if a_scales.dim() else F.ScalingType.TensorWise
    return F.scaled_mm(a, b.T, a_scales, recipe, b_scales, recipe, bias=bias, output_dtype=dtype)


@pytest.mark.parametrize(
    ("version", "by_row", "left", "dtype"),
    [
        (1, False, E4M3, torch.float32),
        (1, False, E5M2, torch.float16),
        (1, False, E4M3, E4M3),
        (1, True, E4M3, torch.bfloat16),
        (2, False, E4M3, torch.bfloat16),
        (2, True, E4M3, torch.bfloat16),
    ],
    ids=str,
)
def test_scaled_mm(version, by_row, left, dtype, device):
    a, b = whole(48, 96, dtype=left), whole(32, 96)
    scales = [2.0 ** torch.randint(-3, 0, shape if by_row else ()) for shape in ((48, 1), (1, 32))]
    bias = whole(32, dtype=dtype) if dtype.itemsize == 2 else None
    sums = a.float() @ b.float().T * scales[0] * scales[1]
    expected = (sums if bias is None else sums + bias).to(dtype)

    model = Parts(lambda m, a, *rest: scaled(version, a, m.b, *rest, dtype), b=nn.Buffer(b))
    inputs = place([a, *scales, bias], device)
    compiled = build(model.to(device), inputs, precision="fp16")
    assert [kernel.arithmetic for kernel in compiled.report.kernels if kernel.arithmetic] == [
        "e4m3"
    ]
    assert torch.equal(compiled(*inputs).float().cpu(), expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("height", [1, 128])
def test_scaled_mm_by_blocks(height):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has these in eager")
    kind = F.ScalingType.BlockWise1x128 if height == 1 else F.ScalingType.BlockWise128x128

    def forward(m, a, a_scales):
        by_run, rest = F.ScalingType.BlockWise1x128, m.scales.T
        second = F.scaled_mm(a, m.b.T, a_scales, by_run, rest.T if height == 1 else rest, kind)
        return torch._scaled_mm(a, m.b.T, a_scales, rest, out_dtype=torch.float32), second

    scales = torch.rand(512 // 128, 256).T if height == 1 else torch.rand(2, 512 // 128)
    model = Parts(forward, b=nn.Buffer(randn(256, 512).to(E4M3)), scales=nn.Buffer(scales)).cuda()
    inputs = randn(128, 512).to(E4M3).cuda(), torch.rand(4, 128).T.cuda()
    compiled = build(model, inputs)
    assert compiled.report.memory.weights < 1.1 * 256 * 512
    for ours, theirs in zip(compiled(*inputs), model(*inputs), strict=True):
        assert relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("form", range(3))
def test_int4pack_mm(form, device):
    outputs, group = [128, 80, 16][form], [32, 64, 128][form]
    values = torch.randint(0, 16, (outputs, 256), dtype=torch.int32)
    if device == "cuda":
        pairs = (values[:, ::2] << 4 | values[:, 1::2]).to(device, torch.uint8)
        packed, product = torch._convert_weight_to_int4pack(pairs, 2 << form), "_weight_int4pack_mm"
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(values, 1)
        product = "_weight_int4pack_mm_for_cpu"
    parts = (torch.randint(-4, 5, (256 // group, outputs, 2)) / 8).bfloat16()
    model = Parts(
        lambda m, x: getattr(torch, product)(x, m.packed, group, m.parts),
        packed=nn.Buffer(packed),
        parts=nn.Buffer(parts),
    ).to(device)
    x = whole(5, 256, dtype=torch.bfloat16).to(device)
    compiled = build(model, [x])
    assert compiled.report.memory.weights < 0.7 * values.numel()
    assert relative_error(compiled(x), model(x)) < 0.004
