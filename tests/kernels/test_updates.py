"""Scatters: how their updates are spread over threads, kept in order and summed."""

import io
import random

import pytest
import torch
from support.harness import Function, Parts, assert_matches, build, check
from torch import nn
from torch.export import Dim

import cupola


@pytest.mark.parametrize(("width", "lanes"), [(64, 8), (10, 2), (197, 0)])
def test_updates_go_in_the_widest_runs_that_a_row_allows(width, lanes, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    rows = 2**23 // width
    inputs = [
        torch.empty(rows + 1, width).half(),
        torch.arange(rows),
        torch.empty(rows, width).half(),
    ]
    build(Function(lambda x, i, y: x.index_copy(0, i, y)), inputs, target="sm_90")
    (source,) = (x for path in tmp_path.glob("*.cu") if "scatter" in (x := path.read_text()))
    assert f"stored[{lanes}]" in source if lanes else "store_run" not in source


def test_a_scatter_into_zeros_beside_weights_that_outgrow_the_cache():
    def forward(m, x, index):
        return m.layer(x), x.new_zeros(1, 100).scatter(1, index, 1.0)

    model = Parts(forward, layer=nn.Linear(1536, 1536)).eval()
    inputs = [torch.randn(1, 1536), torch.tensor([[3]])]
    compiled = build(model, inputs, target="sm_75", optimization_level=1)
    assert any("scatter" in kernel.ops for kernel in compiled.report.kernels)


@pytest.mark.parametrize("seed", range(16))
def test_ordered_sums_along_any_axes(seed, device):
    """The numbers are whole, so every order gives the same sums."""
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 8, 10, 24]) for _ in range(draw.randrange(1, 5))]
    indexed = draw.sample(range(len(shape)), min(draw.choice([1, 1, 2]), len(shape)))
    count = draw.choice([(1,), (8,), (300,), (3, 8)])
    indices = [torch.randint(-shape[axis], shape[axis], count) for axis in indexed]

    def placed(indices):
        by_axis = dict(zip(indexed, indices, strict=True))
        return [by_axis.get(axis) for axis in range(max(indexed) + 1)]

    def put(x, y, *indices):
        return torch.ops.aten.index_put(x, placed(indices), y, True)

    x = torch.randint(-3, 4, shape).to(draw.choice([torch.half, torch.float, torch.double]))
    y = torch.randint_like(torch.ops.aten.index(x, placed(indices)), -3, 4)
    check(put, [x, y, *indices], device, exact=True)


def test_ordered_sums_of_any_size(device):
    model = Function(lambda x, i, y: torch.ops.aten.index_put(x, [None, i], y, True))

    def draw(batch, count, width):
        x, y = (torch.randint(9, (batch, rows, width)).float() for rows in (7, count))
        return [x, torch.randint(7, [count]), y]

    batch, count, width = (Dim(name, min=0, max=6000) for name in ("batch", "count", "width"))
    sizes = ({0: batch, 2: width}, {0: count}, {0: batch, 1: count, 2: width})
    with torch.device(device):
        compiled = build(model, draw(3, 20, 5), dynamic_shapes=[sizes])
        for shape in [(3, 20, 5), (1, 5000, 2), (0, 4, 3), (2, 0, 3), (2, 4, 0), (40, 1, 33)]:
            assert_matches(compiled, model, draw(*shape), exact=True)


def test_an_ordered_sum_of_rows_sorts_one_key_for_each():
    inputs = [torch.empty(50, 4096), torch.arange(40), torch.empty(40, 4096)]
    compiled = build(Function(lambda x, i, y: x.index_put([i], y, True)), inputs, target="sm_90")
    assert len(compiled.report.kernels) <= 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("axis", "width"), [(0, 512), (0, 197), (1, 512)])
def test_few_updates_of_a_large_tensor_sum_in_float32(axis, width, dtype, device):
    """In 16 bits, a sum of ones would stop at 256 or at 2,048."""
    x = torch.randint(2, (12_000, width), device=device).mul(8).to(dtype).transpose(0, axis)
    index = torch.cat([torch.full([4000], 7), torch.arange(0, 12_000, 40)]).to(device)
    y = torch.ones_like(x.index_select(axis, index))
    inputs = [x.contiguous(), index, y]
    compiled = build(Function(lambda x, i, y: x.index_add(axis, i, y)), inputs)
    assert torch.equal(compiled(*inputs), x.float().index_add(axis, index, y.float()).to(dtype))
    assert [k.ops[-1] for k in compiled.report.kernels].count("scatter") == 3


def test_few_updates_of_a_large_state_touch_nothing_else(device):
    def function(x, index, y):
        x.index_reduce_(0, index, y, "prod", include_self=False)
        return y + 1

    with torch.device(device):
        x, index, y = torch.randn(8192, 256).half(), torch.tensor([5, 9, 5]), torch.rand(3, 256)
    inputs = [x.clone(), index, y.half()]
    compiled = build(Function(function), inputs)
    compiled(*inputs), function(x, *inputs[1:])
    assert torch.equal(inputs[0], x)
    assert sum(kernel.bytes for kernel in compiled.report.kernels) < x.nbytes / 10


@pytest.mark.parametrize(("count", "bins"), [(100, 8), (5000, 64), (300_001, 1000), (9000, 9000)])
def test_histograms(count, bins, device):
    x = torch.randint(-5, bins + 5, [count]) + 0.5
    check(lambda x: x.histc(bins, 0, bins), [x], device, exact=True)


def test_many_updates_of_a_few_integers(device):
    model = Function(lambda x, i, y: x.index_add(0, i, y * 2))

    def draw(count):
        x, y = (torch.randint(-9, 9, (rows, 3)).int() for rows in (50, count))
        return [x, torch.randint(50, [count]), y]

    with torch.device(device):
        rows = {0: Dim("count", min=0, max=10**6)}
        compiled = build(model, draw(9000), dynamic_shapes=[(None, rows, rows)])
        for count in (0, 1, 9000, 700_001):
            assert_matches(compiled, model, draw(count), exact=True)


@pytest.mark.parametrize("shape", [(9001, 197), (1_000_003, 1)], ids=str)
def test_many_updates_that_make_no_runs(shape, device):
    x, rows = torch.randn(shape), torch.randperm(shape[0])[1:]
    check(lambda x, i, y: x.index_copy(0, i, y), [x, rows, -x[1:]], device, torch.half, exact=True)


def test_many_columns_are_filled_in_one_pass(device):
    def fill(x, index, value):
        return x.index_fill(1, index, 0.1), x.index_fill(-1, index[:600], value)

    inputs = [torch.randn(1100, 1001), torch.randint(-1001, 1001, [700]), torch.tensor(-2.5)]
    compiled = check(fill, inputs, device, torch.half, exact=True)
    assert all(k.bytes < 10_000 for k in compiled.report.kernels if "scatter" in k.ops)


@pytest.mark.parametrize("include_self", [True, False])
def test_few_updates_at_fixed_places_store_no_copy_of_their_base(include_self, device):
    def forward(m, y):
        ones = y.new_ones(8192, 256)
        return ones.index_reduce(0, m.rows, y, "prod", include_self=include_self)

    model = Parts(forward, rows=nn.Buffer(torch.arange(0, 8192, 90)))
    compiled = check(model, [torch.randn(92, 256)], device, torch.half, exact=True)
    cupola.save(compiled, file := io.BytesIO())
    assert len(file.getvalue()) < 8192 * 256


def into_lines(fill, how, places):
    def scatter(index, y):
        base = y.new_full((*y.shape[:-1], places), fill)
        return base.scatter_reduce(-1, index, y, how) if how else base.scatter(-1, index, y)

    return scatter


@pytest.mark.parametrize(
    ("dtype", "how", "places", "count"),
    [
        (torch.float32, None, 5625, 1369),
        (torch.float16, None, 197, 50),
        (torch.bfloat16, "amax", 33_001, 3000),
        (torch.float32, "sum", 1001, 2000),
        (torch.int64, "amin", 7, 3),
        (torch.int8, None, 4099, 4099),
    ],
    ids=str,
)
def test_updates_that_keep_to_their_lines_of_a_literal_are_one_kernel(
    dtype, how, places, count, device
):
    lines = 3_000_000 // (places * dtype.itemsize) + 151
    index = torch.rand(lines, max(places, count)).argsort()[:, :count] % places
    inputs = [index, torch.randint(-9, 9, (lines, count)).to(dtype)]
    model = Function(into_lines(3, how, places))
    check(model, inputs, device, exact=True)
    assert len(build(model, inputs, target="sm_90").report.kernels) == 1


def test_any_number_of_lines_and_an_index_outside_its_line(device):
    model, dim = Function(into_lines(-1.5, None, 2001)), {0: Dim("lines", min=0, max=5000)}

    def draw(lines):
        return [torch.rand(lines, 2001).argsort()[:, :90].contiguous(), torch.randn(lines, 90)]

    with torch.device(device):
        compiled = build(model, draw(400), dynamic_shapes=[(dim, dim)])
        for lines in (0, 1, 401):
            assert_matches(compiled, model, draw(lines), exact=True)
        index, y = draw(400)
    index[7, 7] = 2001
    if device == "cuda":  # There a later call reports it.
        assert compiled(index, y).ne(-1.5).sum() == y.numel() - 1
    with pytest.raises(cupola.InputError, match="out of range"):
        compiled(index, y)
