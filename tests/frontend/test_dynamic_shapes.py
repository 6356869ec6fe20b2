"""Engines that take a range of shapes."""

import ctypes
import gc
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.harness import Function, Parts, assert_matches, build
from torch import nn
from torch.export import Dim

import cupola
from cupola._core import kernels_compiled


def ranged(low, usual, high):
    return cupola.Input(min_shape=low, opt_shape=usual, max_shape=high)


def test_batch_and_image_size(device):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    model = model.eval().to(device)
    images = ranged((1, 3, 17, 17), (1, 3, 32, 32), (8, 3, 64, 64))
    compiled = build(model, [images], precision="fp32", verify=True)
    for shape in [(1, 3, 32, 32), (1, 3, 17, 64), (8, 3, 64, 17), (3, 3, 41, 30)]:
        assert_matches(compiled, model, [torch.randn(shape, device=device)], precision="fp32")
    with pytest.raises(cupola.InputError, match=r"input.*8"):
        compiled(torch.randn(9, 3, 32, 32, device=device))


def test_batch_and_length_from_an_example_of_one(device):
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval().to(device)
    shapes = {"src": {0: Dim("batch", min=1, max=8), 1: Dim("length", min=1, max=80)}}
    example = torch.randn(1, 9, 32, device=device)
    compiled = build(model, [example], dynamic_shapes=shapes)
    assert example.shape == (1, 9, 32)
    for batch, length in [(1, 1), (1, 9), (8, 80), (3, 33), (1, 9)]:
        assert_matches(compiled, model, [torch.randn(batch, length, 32, device=device)])


def test_views_and_sizes_as_values(device):
    def function(x):
        rows = x.shape[0]
        cells = x.reshape(rows, 2, -1)
        positions = torch.arange(rows, device=x.device)
        views = (x[-1], x[1:], x.flip(0), torch.cat([x, x]), x[: torch.sym_min(rows, 5)])
        return cells.sum(-1) / rows, x.mean(0), x.argmax(0), positions, views, 2 * rows + 1

    model = Function(function).to(device)
    example = torch.randn(7, 6, device=device)
    compiled = build(model, [example], dynamic_shapes=(({0: Dim.DYNAMIC(min=3)},),))
    for rows in (3, 7, 300):
        assert_matches(compiled, model, [torch.randn(rows, 6, device=device)])


def test_shared_and_derived_sizes(device):
    model = Function(lambda x, y: x.view(-1, 2).sum(1) + y)
    half = Dim("half", min=2, max=50)
    x, y = torch.randn(8, device=device), torch.randn(4, device=device)
    compiled = build(model, [x, y], dynamic_shapes=(({0: 2 * half}, {0: half}),))
    assert_matches(compiled, model, [x[:6], y[:3]])
    with pytest.raises(cupola.InputError, match="args"):
        compiled(x, y[:3])


def test_inputs_that_must_agree():
    model = Function(torch.add)
    compiled = build(model, [ranged((1,), (2,), (9,)), ranged((1,), (2,), (9,))])
    for size in (1, 9):
        assert_matches(compiled, model, [torch.randn(size), torch.randn(size)])
    with pytest.raises(cupola.InputError, match=r"args\[1\]"):
        compiled(torch.randn(3), torch.randn(4))


def put_rows(x, rows):
    x = x.clone()
    x[torch.tensor([2, 0])] = rows
    return x


UNCHECKED_BY_EXPORT = {
    "attention": (lambda k, v: F.scaled_dot_product_attention(k, k, v), (2, 2, "n", 8), None),
    "assignment": (put_rows, (4, "n"), (2, "n")),
    "index_add": (lambda x, y: x.index_add(0, torch.tensor([1, 3]), y), (4, "n"), (2, "n")),
    "masked_select": (lambda x, y: x.masked_select(y > 0), (3, "n"), None),
    "select_scatter": (lambda x, y: x.select_scatter(y, 0, 1), (3, "n"), ("n",)),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 0, 1, 3), (4, "n"), (2, "n")),
    "diagonal_scatter": (lambda x, y: x.diagonal_scatter(y), (20, "n"), ("n",)),
}


@pytest.mark.parametrize("name", UNCHECKED_BY_EXPORT)
def test_sizes_that_an_op_needs_equal_are_checked_where_export_does_not(name, tmp_path):
    function, *patterns = UNCHECKED_BY_EXPORT[name]
    patterns[1] = patterns[1] or patterns[0]

    def shapes(*sizes):
        pairs = zip(patterns, sizes, strict=True)
        return [[n if size == "n" else size for size in pattern] for pattern, n in pairs]

    model = Function(function)
    specs = list(map(ranged, shapes(2, 2), shapes(5, 5), shapes(9, 9)))
    cupola.save(build(model, specs, verify=True), tmp_path / "engine")
    compiled = cupola.load(tmp_path / "engine")
    for size in (2, 9):
        assert_matches(compiled, model, list(map(torch.randn, shapes(size, size))))
    for sizes in ((6, 5), (5, 6)):
        with pytest.raises(cupola.InputError, match=r"args\[1\]"):
            compiled(*map(torch.randn, shapes(*sizes)))


def test_a_dynamic_size_of_one_that_the_example_broadcasts():
    model, x, rows = Function(put_rows), torch.randn(4, 6), torch.randn(2, 1)
    with pytest.warns(match="sizes that differ in the examples"):
        compiled = build(model, [x, ranged((2, 1), (2, 1), (2, 6))], fallback=True)
    assert_matches(compiled, model, [x, rows])


def test_groups_of_a_dynamic_number_of_channels_are_left_to_pytorch():
    model = Function(lambda x, w: F.conv1d(x, w, groups=2, padding="same", dilation=2))
    inputs, every_axis = [torch.randn(2, 4, 9), torch.randn(6, 2, 3)], [Dim.AUTO] * 3
    with pytest.warns(match="dynamic number of channels"):
        compiled = build(model, inputs, dynamic_shapes=[(every_axis,) * 2], fallback=True)
    assert_matches(compiled, model, inputs)


def test_a_split_of_an_axis_with_no_end_keeps_its_number_of_pieces():
    model = Function(lambda x: x.split(5))
    compiled = build(model, [torch.randn(5, 2)], dynamic_shapes=[({0: Dim.AUTO},)])
    assert_matches(compiled, model, [torch.randn(3, 2)])
    with pytest.raises(cupola.InputError):
        compiled(torch.randn(6, 2))


def test_sizes_at_which_a_shape_divides_by_zero():
    model = Function(lambda x, columns: x.view(x.shape[0] // columns.shape[0], -1) + 1)
    inputs = [torch.randn(12), torch.randn(3)]
    compiled = build(model, inputs, dynamic_shapes=[({0: Dim.AUTO},) * 2], verify=True)
    assert_matches(compiled, model, [torch.randn(20), torch.randn(4)])
    with pytest.raises(cupola.InputError):
        compiled(torch.randn(3), torch.randn(4))


def test_channels_that_are_constant_only_under_a_guard():
    def space_to_depth(m, x):
        batch, channels, length = x.shape
        x = x.view(batch, channels, length // 4, -1).transpose(2, 3)
        return m.conv(x.reshape(batch, -1, length // 4))

    model = Parts(space_to_depth, conv=nn.Conv1d(12, 8, 3))
    compiled = build(model, [torch.randn(2, 3, 32)], dynamic_shapes=[({2: Dim.AUTO},)])
    assert_matches(compiled, model, [torch.randn(2, 3, 44)])


def test_range_of_one_to_two():
    model = nn.Linear(4, 3)
    compiled = build(model, [ranged((1, 4), (1, 4), (2, 4))])
    for rows in (1, 2):
        assert_matches(compiled, model, [torch.randn(rows, 4)])
    with pytest.raises(cupola.InputError):
        compiled(torch.randn(3, 4))


def test_branch_on_a_size_is_checked_at_each_call(tmp_path):
    model = Function(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    shapes = (({0: Dim.AUTO},),)  # It declares no range, so there is one case.
    cupola.save(build(model, [torch.ones(4)], dynamic_shapes=shapes), tmp_path / "even.cupola")
    compiled = cupola.load(tmp_path / "even.cupola")
    with pytest.raises(cupola.InputError, match=r"args\[0\].shape\[0\] is 5, but .* % 2\) == 0"):
        compiled(torch.randn(5))
    with pytest.raises(cupola.InputError, match=r"args\[0\]"):
        compiled("a string")
    assert_matches(compiled, model, [torch.randn(6)])


def test_range_that_the_model_does_not_allow():
    table = torch.randn(10)
    model = Function(lambda x: x + table[: x.shape[0]])
    with pytest.raises(cupola.InputError, match="range 2 to 20, but .* 10"):
        build(model, [ranged((2,), (4,), (20,))])
    with pytest.raises(cupola.InputError, match="dynamic shapes do not fit"):
        build(nn.Linear(4, 3), [ranged((1, 2), (1, 4), (1, 8))])


def test_shapes_that_the_users_export_gets_wrong_at_size_one():
    def exported(function):
        shapes = (({0: Dim("rows", min=1, max=8)},),)
        return torch.export.export(Function(function), (torch.ones(4, 3),), dynamic_shapes=shapes)

    with pytest.warns(match=r"shape\[0\] is 1: the program was exported"):
        compiled = build(exported(torch.squeeze), None)
    with pytest.raises(cupola.InputError, match=r"shape \[1, 3\]"):
        compiled(torch.ones(1, 3))
    with pytest.raises(cupola.UnsupportedError, match="low end of the range"):
        build(exported(lambda x: F.relu(x[:2])), None)


def test_indexing_ops_with_no_upper_bound(device):
    def function(x, index):
        top = x.sort(-1, descending=True).values.cumsum(-1)
        return top, torch.zeros_like(x).scatter_add(1, index, x), x.gather(1, index).mT.flip(0)

    def inputs(*shape):
        return torch.randint(99, shape, device=device).float(), torch.randint(
            shape[1], shape, device=device
        )

    model, axes = Function(function), {0: Dim("batch", min=1), 1: Dim("length", min=1)}
    compiled = build(model, inputs(3, 20), dynamic_shapes=((axes, axes),))
    before = kernels_compiled()
    for shape in [(1, 1), (70_000, 2), (2, 70_000), (1, 33)]:
        assert_matches(compiled, model, inputs(*shape), exact=True)
    assert kernels_compiled() == before


@pytest.mark.parametrize(("most", "index"), [(2**20, "i32"), (2**28, "i64"), (None, "i64")])
def test_positions_are_as_wide_as_the_range_needs(most, index, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    shapes = (({0: Dim("rows", min=1, max=most)},),)
    build(Function(torch.neg), [torch.randn(4, 8)], dynamic_shapes=shapes, target="sm_90")
    (source,) = tmp_path.glob("*.cu")
    assert f"using Index = {index};" in source.read_text()


@pytest.mark.gpu
def test_tensors_of_over_two_to_the_31_elements():
    model = Function(lambda x: (x.flip(0), x.amax(1)))
    example = torch.zeros(4, 1024, dtype=torch.uint8, device="cuda")
    compiled = build(model, [example], dynamic_shapes=(({0: Dim("rows", min=1)},),))
    x = torch.zeros(2**21 + 5, 1024, dtype=torch.uint8, device="cuda")
    x[-1, 7], x[1, 9] = 3, 4
    flipped, peaks = compiled(x)
    assert (flipped[0, 7], flipped[-2, 9], peaks[-1], peaks[1], peaks.sum()) == (3, 4, 3, 4, 7)


class Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "a", "b", "c", "mapped", "d", "e", "allocated", "f", "g")
    ]


def bytes_in_use(device):
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    heap = mallinfo()
    return heap.allocated + heap.mapped + (torch.cuda.memory_allocated() if device == "cuda" else 0)


def growth_over_new_shapes(device):
    """The bytes that a second thousand shapes add, and the kernels that all of them compile."""
    model = nn.TransformerEncoderLayer(8, 1, 8, batch_first=True).eval().to(device)
    compiled = build(model, [ranged((1, 1, 8), (2, 9, 8), (20, 100, 8))])
    # Each half ends on small shapes, so that what is kept for recent ones weighs the same.
    shapes = sorted(itertools.product(range(1, 21), range(1, 101)), key=lambda x: -x[0] * x[1])

    def call_on(shapes):
        for batch, length in shapes:
            x = torch.ones(batch, length, 8, device=device)
            compiled(x), compiled(x)
        return bytes_in_use(device)

    before = kernels_compiled()
    after_a_thousand = call_on(shapes[::2])
    return call_on(shapes[1::2]) - after_a_thousand, kernels_compiled() - before


def test_memory_stops_growing(device):
    """In a new process: where PyTorch's profiler has run, each CUDA graph leaves 230 bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        growth, kernels = process.submit(growth_over_new_shapes, device).result()
    assert growth < 100_000
    assert kernels == 0
