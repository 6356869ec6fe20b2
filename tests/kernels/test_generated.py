"""The generated kernels' ways with awkward shapes: transpositions, odd counts and long rows."""

import math
import random

import pytest
import torch
from support.harness import FLOATS, Function, assert_matches, build, check, place
from support.ir_text import DTYPES, Compiled
from support.tuning import assert_all_right
from torch import nn
from torch.nn.functional import pad
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("dtype", "shape", "order"),
    [
        ("f16", [3, 72, 150], [0, 2, 1]),
        ("f32", [37, 41], [1, 0]),
        ("u8", [5, 12, 2, 9], [2, 3, 0, 1]),
    ],
    ids=str,
)
def test_transposition(device, dtype, shape, order):
    text = f"""
        %x: {dtype}{shape} = input(index=0)
        %y: {dtype}{[shape[axis] for axis in order]} = permute(%x, order={order})
        return %y
    """
    x = torch.randint(200, shape).to(DTYPES[dtype])
    assert torch.equal(Compiled(text, device)(x)[0], x.permute(order))


def test_transposition_of_any_size(device):
    text = """
        %x: f32[batch, 4 * rows, columns] = input(index=0)
        %y: f32[batch, columns, 4 * rows] = permute(%x, order=[0, 2, 1])
        %rows: f32[rows] = input(index=1)
        return %y
    """
    compiled = Compiled(text, device, batch=(0, 2, 9), rows=(0, 16, None), columns=(0, 64, None))
    for batch, rows, columns in [(2, 16, 64), (1, 1, 1), (3, 9, 131), (2, 0, 5), (2, 5, 0)]:
        x = torch.randn(batch, 4 * rows, columns)
        assert torch.equal(compiled(x, torch.empty(rows))[0], x.mT)


ODD = {
    "plain": lambda x, ids: x * 2 + 1,
    "broadcast": lambda x, ids: x * x[:1] + x[:, :1],
    "shifted": lambda x, ids: pad(x[:, 1:], (0, 3)) * 2,
    "gathered": lambda x, ids: x[ids] + 1,
    "scattered": lambda x, ids: x.index_copy(0, ids, x * 2),
    "in place": lambda x, ids: x.cumsum(1).relu() * 2,
    "two types": lambda x, ids: (x > 0, x.float() * 3),
}


@pytest.mark.parametrize("name", ODD)
def test_pointwise_work_leaves_no_element_out(name, device):
    """The usual size is large enough for wide runs, which most sizes are no multiple of."""
    model = Function(ODD[name])

    def draw(rows):
        return [torch.randint(-9, 9, (rows, 3)).half(), torch.randperm(rows)]

    with torch.device(device):
        rows = {0: torch.export.Dim("rows", max=500_000)}
        compiled = build(model, draw(400_001), dynamic_shapes=[(rows, rows)])
        for count in (2, 3, 8, 685, 400_001):
            inputs = draw(count)
            assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("count", "is_wide"), [(1001, False), (3_000_001, True)])
def test_a_large_odd_count_moves_in_wide_runs(count, is_wide, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    build(nn.ReLU().eval(), [torch.empty(count).half()], target="sm_90")
    (source,) = tmp_path.glob("*.cu")
    assert ("store_run(" in source.read_text()) == is_wide


CENTERED = """
    %x: f16[2, n, 3] = input(index=0)
    %peak: f16[{kept}] = reduce(%x, axes={axes}, combine="max")
    %peaks: f16[2, n, 3] = broadcast(%peak)
    %centered: f16[2, n, 3] = sub(%x, %peaks)
    %lowest: f16[{kept}] = reduce(%centered, axes={axes}, combine="min")
    return %lowest, %centered
"""
TOTAL = """
    %x: i64[n] = input(index=0)
    %total: i64[1] = reduce(%x, axes=[0], combine="add")
    %negated: i64[1] = neg(%total)
    return %negated
"""
LONG = {"n": (1, 300_007, None)}


@pytest.mark.parametrize(("kept", "axes"), [("2, 1, 1", [1, 2]), ("1, 1, 3", [0, 1])], ids=str)
def test_long_rows_and_what_follows_them(device, kept, axes):
    compiled = Compiled(CENTERED.format(kept=kept, axes=axes), device, **LONG)
    for length in (1, 1001, 30_011):
        x = -torch.randint(1, 2000, (2, length, 3)).half()
        centered = x - x.amax(axes, True)
        assert all(map(torch.equal, compiled(x), [centered.amin(axes, True), centered]))


def test_long_rows_in_pieces(device):
    model = channels_last(nn.GroupNorm(3, 12))
    check(model, [torch.randn(2, 501, 499, 12) + 3], device, torch.float16)


def test_long_sum(device):
    x = torch.randint(2**40, (300_007,))
    assert Compiled(TOTAL, device, **LONG)(x)[0] == -x.sum()


def test_only_long_rows_are_split():
    assert len(Compiled(TOTAL, "sm_90", **LONG).steps) == 2
    assert len(Compiled(TOTAL, "sm_90", n=(1, 1000, None)).steps) == 1
    assert len(Compiled(CENTERED.format(kept="1, 1, 3", axes=[0, 1]), "sm_75", **LONG).steps) == 6


def channels_last(layer):
    return nn.Sequential(
        Function(lambda x: x.permute(0, 3, 1, 2)), layer, Function(lambda x: x.permute(0, 2, 3, 1))
    )


LARGE = {
    "odd count": lambda: (Function(lambda x: x.relu() + x[0]), (1499, 1501)),
    "layer norm": lambda: (nn.LayerNorm(776), (3001, 776)),
    "RMS norm across a cluster": lambda: (nn.RMSNorm(70_001, 1e-6), (33, 70_001)),
    "a few long softmaxes": lambda: (nn.Softmax(1), (2, 200_008)),
    "odd softmax": lambda: (nn.Softmax(1), (12_001, 197)),
    "long odd softmax": lambda: (nn.LogSoftmax(1), (70, 50_257)),
    "odd layer norm": lambda: (nn.LayerNorm(1030), (2100, 1030)),
    "many parts": lambda: (Function(lambda x: torch.cat([*x], 1)), (37, 2500, 24)),
    "softmax of a middle axis": lambda: (nn.Softmax(1), (35, 61, 1028)),
    "softmax of a long first axis": lambda: (nn.Softmax(0), (777, 3000)),
    "group norm": lambda: (nn.GroupNorm(4, 24), (25, 24, 60, 62)),
    "group norm, channels last": lambda: (channels_last(nn.GroupNorm(7, 70)), (9, 61, 60, 70)),
    "groups of one run": lambda: (channels_last(nn.GroupNorm(5, 40)), (11, 100, 101, 40)),
    "mean of a middle axis": lambda: (Function(lambda x: x.mean(1)), (201, 50, 264)),
    "transposition": lambda: (Function(lambda x: x.mT), (3, 1000, 777)),
    "sum with a transposition": lambda: (Function(lambda x: x + x.mT * x[0]), (1500, 1500)),
    "padded transposition": lambda: (Function(lambda x: pad(x, (3, 2, 1, 0)).mT), (99, 50, 456)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("name", LARGE)
def test_every_mapping_of_a_large_tensor(name, level, tried):
    model, shape = LARGE[name]()
    check(model, [torch.randn(shape)], "cuda", torch.float16, optimization_level=level)
    if level > 0:
        assert_all_right(tried())


@pytest.mark.parametrize("name", LARGE)
def test_a_large_tensor_takes_one_kernel(name):
    model, shape = LARGE[name]()
    compiled = build(model.eval().half(), [torch.empty(shape).half()], target="sm_90")
    # That image stays in the cache, where a second kernel beats a cluster that holds it.
    assert len(compiled.report.kernels) == (2 if name == "groups of one run" else 1)


@pytest.mark.parametrize("longest", [900, 30_000])
def test_rows_that_are_held_on_chip_may_have_any_length(longest, device):
    model = Function(lambda x, mask: (x + mask).softmax(1))
    with torch.device(device):
        length = torch.export.Dim("length", min=2, max=longest)
        examples = [torch.randn(5, longest - 9), torch.randn(longest - 9)]
        compiled = build(model, examples, dynamic_shapes=[({1: length}, {0: length})])
        for columns in (2, 33, longest - 9, longest):
            assert_matches(compiled, model, [torch.randn(5, columns), torch.randn(columns)])


ROWS = {
    "softmax": lambda x, y: (x * y).softmax(1),
    "sum and norm": lambda x, y: (x.sum(1), x * x.square().mean(1, True).rsqrt() + y),
    "product": lambda x, y: x @ y,
}


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("name", ROWS)
def test_rows_start_anywhere_within_a_run(name, dtype, device):
    model, length = Function(ROWS[name]), torch.export.Dim("length", min=2, max=1100)

    def draw(columns):
        return place([torch.randn(9, columns), torch.randn(columns)], device, dtype)

    check(model, draw(1027), device)
    compiled = build(model, draw(1090), dynamic_shapes=[({1: length}, {0: length})])
    for columns in (2, 7, 8, 14, 15, 16, 1001, 1100):
        assert_matches(compiled, model, draw(columns))


@pytest.mark.parametrize("seed", range(6))
def test_a_concatenation_of_many_parts(seed, device):
    draw = random.Random(seed)
    unit, axis = draw.choice([1, 2, 8]), draw.choice([0, 1, 1])
    sizes = [
        unit * draw.randrange(4) for _ in range(draw.randrange(12, 40) * (10 if seed == 3 else 1))
    ]
    parts = [torch.randn([size, 24] if axis == 0 else [17, size]) for size in sizes]

    def join(*parts):
        changed = [x.flip(0) * 2 if i % 3 else x for i, x in enumerate(parts)]
        return torch.cat(changed if seed % 2 == 0 else parts, axis).relu()

    check(join, parts, device, torch.float16, exact=True, optimization_level=2)


@pytest.mark.parametrize(
    ("function", "shape", "text"),
    [
        (nn.Softmax(1), (64, 50_257), ".fetch("),
        (Function(lambda x: torch.cat([*x], 1)), (20, 100, 24), "else"),
    ],
    ids=["odd rows", "many parts"],
)
def test_awkward_shapes_still_move_in_runs(function, shape, text, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    build(function.eval(), [torch.empty(shape).half()], target="sm_90")
    (source,) = (path.read_text() for path in tmp_path.glob("*.cu"))
    assert text in source and "store_run(" in source


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([300_000], [300_000, 64]),
        ([10, 300_001], [300_001]),
        ([3, 2, 100_000], [3, 100_000, 20]),
        ([2, 3, 200_000], [200_000, 5]),
    ],
    ids=str,
)
def test_a_narrow_product_with_a_long_sum_is_split(left, right, device):
    inputs = [torch.randint(-1, 2, shape).float() for shape in (left, right)]
    check(lambda a, b: (a @ b).relu(), inputs, device, exact=True)
    kernels = build(Function(torch.matmul), inputs, target="sm_90").report.kernels
    assert [kernel.ops[-1] for kernel in kernels[:2]] == ["reduce", "reduce"]


@pytest.mark.parametrize("left", [0, 77])
def test_the_first_extreme_of_a_long_vector(left, device):
    """It is looked for in one part, and in what is `left` after the last."""
    size, model = 2**23 + left, Function(lambda x: (x.argmax(), *x.min(0)))
    x = torch.rand(size, device=device)
    compiled = build(model, [x])
    for places, value in [([-1], 2), ([5_000_000, -9], -1), ([4095, 4096], 2), ([9000], math.nan)]:
        x[places] = value
        assert_close(compiled(x), model(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", ["sm_75", "sm_89", "sm_120"])
def test_a_long_row_takes_one_kernel_on_any_gpu(target):
    compiled = build(nn.Softmax(1).eval(), [torch.empty(500, 20_000).half()], target=target)
    assert len(compiled.report.kernels) == 1


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_a_clamp_at_zero_and_a_test_of_it(dtype, device):
    def function(x):
        clamped, chosen = x.clamp(max=7).clamp(min=0), torch.where(x < 0, 0, x.clamp(max=5))
        return torch.where(clamped == 7, x, clamped), torch.where(chosen == 5, x, chosen)

    check(function, [torch.arange(-20, 20, dtype=dtype)], device, exact=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_short_integers_divide_exactly(dtype, device):
    """Every dividend, by every divisor of eight bits or by a spread of longer ones."""
    limits = torch.iinfo(dtype)
    every = torch.arange(limits.min, limits.max + 1)
    some = (
        every[every != 0]
        if dtype.itemsize == 1
        else torch.cat([every[::131], torch.tensor([1, -1, 3, -7])])
    )
    a, b = every[:, None].to(device, dtype), some.to(device, dtype)

    def divide(a, b):
        return a.div(b, rounding_mode="trunc"), a.fmod(b)

    expected = [x.to(dtype) for x in divide(a.int(), b.int())]
    assert all(map(torch.equal, build(Function(divide), [a, b])(a, b), expected))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "axis"), [(torch.float32, 1), (torch.float16, 0)], ids=str)
def test_many_parts_of_odd_length(dtype, axis, tried):
    def stack(*parts):
        return torch.stack(parts, axis)

    parts = [torch.randn(3, 20_001) for _ in range(40)]
    check(stack, parts, "cuda", dtype, exact=True, optimization_level=2)
    candidates = tried()
    assert_all_right(candidates)
    assert any(candidate["config"].get("spread_axis") for candidate in candidates)
