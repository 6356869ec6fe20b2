"""Scan, sort and scatter, as the IR defines them, at sizes that cross their kernels' seams."""

import math

import pytest
import torch
from support.ir_text import DTYPES, Compiled

import cupola


def small_integers(shape, dtype):
    """They tie often, and their sums are exact in any order."""
    low = 0 if dtype in ("bool", "u8") else -2
    return torch.randint(low, 3, shape).to(DTYPES[dtype])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def scans(dtype, shape, axis, combines=("add", "min", "max")):
    lines = [f"%x: {dtype}{shape} = input(index=0)"]
    lines += [f'%{c}: {dtype}{shape} = scan(%x, axis={axis}, combine="{c}")' for c in combines]
    return "\n".join([*lines, "return " + ", ".join(f"%{c}" for c in combines)])


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("f32", [2, 4500], 1),
        ("f16", [3, 300, 5], 1),
        ("i64", [7, 300], 0),
        ("u8", [37, 70], 1),
        ("bool", [9, 1, 2], 0),
    ],
    ids=str,
)
def test_scan(device, dtype, shape, axis):
    x = small_integers(shape, dtype)
    if x.is_floating_point():
        x[0, 200] = math.nan
    expected = [x.double().cumsum(axis), x.cummin(axis).values, x.cummax(axis).values]
    if dtype == "u8":
        expected[0] = expected[0].long()
    assert_same(Compiled(scans(dtype, shape, axis), device)(x), [e.to(x.dtype) for e in expected])


def test_scan_of_any_length(device):
    text = scans("f64", "[rows, length]", 1, ["mul"])
    compiled = Compiled(text, device, rows=(0, 2, None), length=(0, 40, None))
    for shape in [(2, 40), (0, 5), (5, 0), (70, 1), (1, 1001)]:
        x = torch.tensor([-1, 0.5, 2]).double()[torch.randint(3, shape)]
        assert_same(compiled(x), [x.cumprod(1)])


def test_scan_of_a_few_long_lines(device):
    compiled = Compiled(scans("f16", "[2, n, 3]", 1), device, n=(0, 200_000, None))
    for length in (0, 1, 9001):
        x = small_integers((2, length, 3), "f16")
        assert_same(compiled(x), [x.double().cumsum(1).half(), x.cummin(1)[0], x.cummax(1)[0]])


def sorts(dtype, shape):
    return f"""
        %x: {dtype}{shape} = input(index=0)
        %up: i64{shape} = sort(%x, descending=0)
        %down: i64{shape} = sort(%x, descending=1)
        return %up, %down
    """


def orders(x):
    return [x.sort(stable=True, descending=down).indices for down in (False, True)]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("f32", [2, 3, 37]), ("bf16", [2, 4099]), ("i64", [1025]), ("bool", [5, 64]), ("i8", [3, 1])],
    ids=str,
)
def test_sort_is_stable_with_nan_largest(device, dtype, shape):
    x = small_integers(shape, dtype)
    if x.is_floating_point():
        for special in (math.nan, math.inf, -math.inf, -0.0):
            x[torch.rand(shape) < 0.1] = special
    elif dtype == "i64":
        x += 2**62
    assert_same(Compiled(sorts(dtype, shape), device)(x), orders(x))


def test_sort_of_any_length(device):
    compiled = Compiled(sorts("f32", "[rows, n]"), device, rows=(0, 2, None), n=(0, 9, None))
    for shape in [(2, 9), (0, 3), (3, 0), (1, 1024), (2, 4096), (1, 17000)]:
        x = torch.randn(shape)
        assert_same(compiled(x), orders(x))


def scatters(dtype, combines, ordered, count="n"):
    """Updates whole rows of a matrix."""
    lines = [
        f"%x: {dtype}[5, 8] = input(index=0)",
        f"%rows: i64[{count}, 1] = input(index=1)",
        f"%updates: {dtype}[{count}, 8] = input(index=2)",
        f"%i: i64[{count}, 8] = broadcast(%rows)",
        f"%j: i64[{count}, 8] = iota(axis=1)",
    ]
    lines += [
        f'%{c}: {dtype}[5, 8] = scatter(%x, %i, %j, %updates, combine="{c}", ordered={ordered})'
        for c in combines
    ]
    return "\n".join([*lines, "return " + ", ".join(f"%{c}" for c in combines)])


COMBINES = {
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "copy": lambda _, update: update,
}


def one_by_one(combine, x, rows, updates):
    x = x.clone()
    for row, update in zip(rows.flatten().tolist(), updates, strict=True):
        x[row] = COMBINES[combine](x[row], update)
    return x


@pytest.mark.parametrize("dtype", ["f32", "f16", "i64", "i8", "bool"])
def test_scatter_combines_repeated_indices(device, dtype):
    combines = ["add", "mul", "min", "max"]
    x, updates = small_integers((5, 8), dtype), small_integers((9, 8), dtype)
    if x.is_floating_point():
        x[1, 2] = updates[3, 4] = math.nan
    inputs = (x, torch.randint(4, (9, 1)), updates)
    expected = [one_by_one(combine, *inputs) for combine in combines]
    assert_same(Compiled(scatters(dtype, combines, 0, 9), device)(*inputs), expected)


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16", "i32"])
def test_scatter_of_extremes_of_either_sign(device, dtype):
    x, updates = ((torch.randn(rows, 8) * 9).to(DTYPES[dtype]) for rows in (5, 300))
    x[:, 0], updates[:, 0] = -x[:, 0].abs() - 1, -updates[:, 0].abs() - 1
    x[:, 1], updates[:, 1] = x[:, 1].abs() + 1, updates[:, 1].abs() + 1
    if x.is_floating_point():
        x[0], x[1], updates[5, :4], updates[6, 4:] = math.nan, -math.nan, math.nan, -math.nan
        updates[7, 2], updates[8, 3] = math.inf, -math.inf
    rows = torch.randint(5, (300, 1))
    rows[5:9] = torch.tensor([[2], [2], [3], [3]])
    expected = [one_by_one(combine, x, rows, updates) for combine in ("min", "max")]
    compiled = Compiled(scatters(dtype, ["min", "max"], 0, 300), device)
    assert_same(compiled(x, rows, updates), expected)


def test_ordered_scatter_has_the_bits_of_a_loop(device):
    compiled = Compiled(scatters("f32", ["add", "copy"], 1), device, n=(0, 9, 400))
    for count in (0, 1, 400):
        inputs = (torch.randn(5, 8), torch.randint(5, (count, 1)), torch.randn(count, 8))
        assert_same(compiled(*inputs), [one_by_one(c, *inputs) for c in ("add", "copy")])


@pytest.mark.parametrize("ordered", [0, 1])
def test_update_out_of_range_is_dropped_and_reported(device, ordered):
    text = scatters("f32", ["copy"], ordered, 4)
    text = text.replace("return %copy", "%kept: f32[5, 8] = overwrite(%x, %copy)\nreturn %kept")
    compiled = Compiled(text, device)
    x, updates = torch.zeros(5, 8, device=device), torch.ones(4, 8)
    inputs = (x, torch.tensor([[-1], [2], [5], [2**40]]), updates)
    with pytest.raises(cupola.InputError, match="out of range"):
        for _ in range(2):  # A GPU may report it only at the next call.
            compiled(*inputs)
            x.cpu()
    assert x.sum(1).tolist() == [0, 0, 8, 0, 0]


def test_constants_fold():
    text = """
        %x: i64[4] = input(index=0)
        %steps: i64[4] = iota(axis=0)
        %sums: i64[4] = scan(%steps, axis=0, combine="add")
        %order: i64[4] = sort(%sums, descending=1)
        %table: i64[4] = scatter(%steps, %order, %sums, combine="add", ordered=0)
        %y: i64[4] = mul(%x, %table)
        return %y
    """
    compiled = Compiled(text, "cpu")
    assert compiled.steps == ["mul"]
    assert compiled(torch.ones(4).long())[0].tolist() == [6, 4, 3, 3]


def test_shifts_by_any_count(device):
    text = """
        %x: i8[6] = input(index=0)
        %count: i8[6] = input(index=1)
        %left: i8[6] = shift_left(%x, %count)
        %right: i8[6] = shift_right(%x, %count)
        return %left, %right
    """
    inputs = torch.tensor([[-7, -7, 7, 7, 65, -128], [1, 8, -1, 100, 1, 7]], dtype=torch.int8)
    left, right = Compiled(text, device)(*(x.clone() for x in inputs))
    assert (left.tolist(), right.tolist()) == ([-14, 0, 0, 0, -126, 0], [-4, -1, 0, 0, 32, -1])


def test_concat_of_a_thousand_parts(device):
    lines = ["%x: i32[1100] = input(index=0)"]
    lines += [f"%{n}: i32[1] = slice(%x, starts=[{1099 - n}], steps=[1])" for n in range(1100)]
    parts = ", ".join(f"%{n}" for n in range(1100))
    text = "\n".join([*lines, f"%y: i32[1100] = concat({parts}, axis=0)", "return %y"])
    x = torch.arange(1100, dtype=torch.int32)
    assert_same(Compiled(text, device)(x), [x.flip(0)])


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("sm_75", "bf16"), ("sm_80", "bool"), ("sm_89", "f64"), ("sm_90", "f16"), ("sm_120", "i16")],
)
def test_kernels_compile(target, dtype):
    assert Compiled(scans(dtype, [3, 900], 1, ["add"]), target).steps == ["scan"]
    assert Compiled(sorts(dtype, [3, 2000]), target).steps == ["sort"] * 2
    assert Compiled(scatters(dtype, ["add"], 0, 9), target).steps == ["copy", "scatter"]
    assert Compiled(scatters(dtype, ["max"], 1, 9), target).steps[-1] == "scatter"
