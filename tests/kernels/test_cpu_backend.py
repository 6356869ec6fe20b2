"""What is particular to the CPU back end: its own elementary functions, how it lays work across
lanes, tiles and threads, and its instruction sets. The other suites run on it too."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, build, check
from torch import nn

from cupola import _core

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]


def run(function, *inputs):
    return build(Function(function), inputs)(*inputs)


def spread_of_floats():
    """Every exponent and both signs, and the values that functions tend to get wrong."""
    spread = torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 88.72, 88.73, -103.9])
    return torch.cat([spread, special])


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid])
def test_elementary_function_is_within_three_ulp(function):
    x = spread_of_floats()
    if function is torch.sigmoid:
        x = x.masked_fill(x < -87, -math.inf)  # As in eager, a subnormal result becomes zero.
    ours, truth = run(function, x), function(x.double())
    rounded = truth.float()
    finite = rounded.isfinite()
    torch.testing.assert_close(ours[~finite], rounded[~finite], equal_nan=True)
    assert torch.equal(ours[finite].signbit(), rounded[finite].signbit())
    ulp = rounded.abs().nextafter(torch.tensor(math.inf)) - rounded.abs()
    assert ((ours - truth).abs() / ulp)[finite].max() <= 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_convert_as_in_eager(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    inputs = (every, spread_of_floats())
    check(lambda narrow, wide: (narrow.float(), wide.to(dtype)), inputs, "cpu", exact=True)


@pytest.mark.parametrize("dtype", SIGNED, ids=str)
def test_integers_wrap_and_division_never_traps(dtype):
    def arithmetic(a, b):
        return torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a.abs(), a * a

    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    a = torch.tensor([least, most, -7], dtype=dtype)
    compiled = build(Function(arithmetic), (a, torch.ones_like(a)))
    results = compiled(a, torch.tensor([-1, 0, 2], dtype=dtype))
    expected = [[least, 0, -3], [0, 0, -1], [least, most, 7], [0, 1, 49]]
    assert [result.tolist() for result in results] == expected


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_float_beyond_an_integer_saturates(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([math.inf, 1e30, -math.inf, -1e30, math.nan, -2.9])
    assert run(lambda x: x.to(dtype), x).tolist() == [most, most, least, least, 0, -2]


# Each ends runs of lanes in its own way, or needs lanes along another axis than the last.
VIEWS = {
    "transpose": lambda x: x.permute(2, 0, 1) + 1,
    "reshape_across_axes": lambda x: x.permute(0, 2, 1).reshape(35, -1).T + 1,
    "flip": lambda x: x.flip(0, 2) + 1,
    "flip_of_reshape": lambda x: x.transpose(0, 1).reshape(-1).flip(0)[::3] + 1,
    "pad": lambda x: F.pad(x, (3, 1500, 1, 2), value=2.0),
    "concat": lambda x: torch.cat([x[..., :1], x * 2, x[..., 5:900]], 2),
    "interleave": lambda x: torch.stack([x, -x], 3),
    "max_of_padded": lambda x: F.pad(x, (2, 2, 2, 2)).transpose(1, 2).amax(0),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_wider_than_a_run(view):
    check(VIEWS[view], (torch.randn(5, 7, 1301),), "cpu", exact=True)


def test_gather_through_views_and_padding():
    def pick(x, index):
        return F.pad(x.T, (2, 3)).flip(0).reshape(-1)[index]

    check(
        pick,
        (torch.randn(13, 7), torch.randint(-126, 126, (3, 700))),
        "cpu",
        exact=True,
    )


@pytest.mark.parametrize(("shape", "axis"), [((2, 1 << 21), 1), ((1 << 15, 128), 0)])
def test_long_sum_is_correctly_rounded(shape, axis):
    x = torch.full(shape, 0.1)
    assert torch.equal(run(lambda x: x.sum(axis), x), x.double().sum(axis).float())


def test_symbolic_size_may_be_zero():
    """Built as IR, since export rules out a size of 0."""
    graph = _core.Graph()
    x = graph.add("input", [], {"index": 0}, "f32", [_core.Size.symbol("rows", 0, 9), 6])
    transposed = graph.add("permute", [x], {"order": [1, 0]})
    graph.outputs = [
        graph.add("neg", [x]),
        graph.add("reduce", [x], {"axes": [0], "combine": "add"}),
        graph.add("softmax", [x], {"axes": [0]}),
        graph.add("matmul", [x, x], {"tf32": 0}),
        graph.add("matmul", [transposed, transposed], {"tf32": 0}),
    ]
    engine = _core.compile(
        graph,
        {},
        state_keys=[],
        input_names=["x"],
        usual={"rows": 4},
        device="cpu",
        target=None,
        precision=None,
        level=0,
        progress=lambda *_: None,
    )
    runner = _core.Runner(engine, [torch.empty(0)] * 5, torch.empty(0, dtype=torch.uint8))
    for rows in (9, 0, 1):
        x = torch.randn(rows, 6)
        expected = -x, x.sum(0, keepdim=True), x.softmax(0), x @ x.T, x.T @ x
        torch.testing.assert_close(runner(x), expected)


PRODUCTS = {
    "many_tiles": (torch.matmul, (1030, 70), (70, 205)),
    "transposed": (lambda a, b: a.mT @ b.mT, (3, 33, 50), (3, 41, 33)),
    "broadcast_batch": (torch.matmul, (2, 1, 9, 17), (1, 3, 17, 30)),
    "sliced": (lambda a, b: a[1:, 3:] @ b[::2, 1::2], (20, 23), (40, 31)),
    "repeated_rows": (
        lambda a, b: a.expand(30, 40) @ b.expand(40, 25),
        (1, 40),
        (1, 25),
    ),
    "one_row": (F.linear, (1, 300), (77, 300)),
    "one_column": (torch.matmul, (77, 300), (300, 1)),
    "outer": (torch.matmul, (50, 1), (1, 60)),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("product", PRODUCTS)
def test_matmul(product, dtype):
    function, *shapes = PRODUCTS[product]
    check(function, map(torch.randn, shapes), "cpu", dtype)


CONVOLUTIONS = {
    "few_channels": (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 45, 37)),
    "pointwise_groups": (lambda: nn.Conv2d(12, 18, 1, groups=3), (2, 12, 19, 17)),
    "pointwise_strided": (lambda: nn.Conv2d(12, 8, 1, 2, 1), (1, 12, 9, 8)),
    "dilated_groups": (
        lambda: nn.Conv2d(8, 12, (3, 2), 1, (4, 1), (2, 3), 2),
        (2, 8, 9, 11),
    ),
    "depthwise": (lambda: nn.Conv2d(19, 19, 3, 2, 1, groups=19), (2, 19, 14, 9)),
    "depthwise_doubling": (lambda: nn.Conv2d(5, 10, 3, groups=5), (1, 5, 8, 8)),
    "one_axis": (lambda: nn.Conv1d(4, 6, 5, padding=6), (3, 4, 3)),
    "three_axes": (
        lambda: nn.Conv3d(2, 5, (2, 3, 4), (1, 2, 1), (1, 1, 2)),
        (2, 2, 5, 6, 7),
    ),
}


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("convolution", CONVOLUTIONS)
def test_convolution(convolution, dtype):
    layer, shape = CONVOLUTIONS[convolution]
    check(layer(), (torch.randn(shape),), "cpu", dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "added"])
@pytest.mark.parametrize(("queries", "keys"), [(300, 141), (1, 50)])
def test_attention(queries, keys, masking, dtype):
    def attend(q, k, v, mask=None):
        causal = masking == "causal"
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    shapes = (2, 4, queries, 24), (2, 2, keys, 24), (2, 2, keys, 10)
    keeps = torch.rand(2, 1, queries, keys) < 0.7
    keeps[0, 0, -1] = False  # A query with no key.
    masks = {"boolean": [keeps], "added": [torch.randn(queries, keys)]}.get(masking, [])
    check(attend, [*map(torch.randn, shapes), *masks], "cpu", dtype)


def test_every_call_gives_the_same_bits():
    x = torch.randn(700, 700)
    compiled = build(Function(lambda x: (x @ x).softmax(1).sum(0)), (x,))
    first = compiled(x)
    assert all(torch.equal(compiled(x), first) for _ in range(5))


@pytest.mark.skipif("CUPOLA_CPU_BASELINE" in os.environ, reason="is already on the baseline")
def test_baseline_instruction_set():
    chosen = "elementary or convert or wrap or saturates or long_sum or float32"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    environment = os.environ | {"CUPOLA_CPU_BASELINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("depth", [512, 4099, 140_000])
def test_integer_products_are_exact_in_floats_and_wrap_beyond_them(depth):
    a = torch.randint(-128, -120, (17, depth), dtype=torch.int8)
    b = torch.randint(-128, -120, (depth, 32), dtype=torch.int8)
    compiled = build(Function(torch._int_mm), (a, b))
    assert torch.equal(compiled(a, b), (a.long() @ b.long()).int())
    assert any(x.kind == "cpu.matmul" for x in compiled.report.kernels) == (depth < 2**16)
