"""Scans, and the positions of a mask's true elements, which take one."""

import random

import pytest
import torch
from support.harness import Function, assert_matches, build, check, place
from support.ir_text import Compiled
from torch.export import Dim
from torch.testing import assert_close


@pytest.mark.parametrize("seed", range(10))
def test_scans_of_any_shape(seed, device):
    draw = random.Random(seed)
    length = draw.choice([3, 40, 197, 384, 1002, 9000])
    shape = [
        draw.randrange(1, 5),
        length,
        draw.choice([1, 1, 1, 3, 40] if length < 999 else [1, 2]),
    ]
    x = torch.randint(-3, 4, shape).to(draw.choice([torch.half, torch.float, torch.long]))

    def scans(x):
        return x.cumsum(1), x.cummax(1)[0]

    check(scans, [x], device, exact=True)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, [1, 4096 * 70, 1]),
        (torch.float16, [2, 300_001, 1]),
        (torch.int64, [3, 100_002, 1]),
        (torch.float32, [2, 70_001, 3]),
    ],
    ids=str,
)
def test_a_few_long_lines_are_scanned_in_parts(dtype, shape, device):
    """Each sum is small and whole, so every order gives it."""
    x = torch.randint(-9, 9, shape).diff(dim=1, prepend=torch.zeros(shape[0], 1, shape[2]))
    compiled = check(lambda x: x.cumsum(1), [x.to(dtype)], device, exact=True)
    assert len(compiled.report.kernels) == (3 if device == "cuda" else 1)
    rising = torch.randint(9, shape) + torch.arange(shape[1])[:, None] // 500
    check(lambda x: x.cummax(1)[0], [rising.to(dtype)], device, exact=True)


def test_a_scan_in_parts_takes_any_length(device):
    text = """
        %x: i32[rows, n] = input(index=0)
        %y: i32[rows, n] = scan(%x, axis=1, combine="add")
        return %y
    """
    compiled = Compiled(text, device, rows=(0, 1, 9), n=(0, 500_000, None))
    for shape in [(1, 500_000), (3, 4096), (2, 4097), (9, 8191), (2, 1), (2, 0), (0, 5000)]:
        x = torch.randint(-9, 9, shape).int()
        assert torch.equal(compiled(x)[0], x.cumsum(1).int())


def test_true_positions_of_any_length(device):
    text = """
        %x: bool[n] = input(index=0)
        %y: i64[n + 1] = compact(%x)
        return %y
    """
    compiled = Compiled(text, device, n=(0, 9000, None))
    for length in (0, 1, 31, 4095, 4096, 4097, 100_003):
        for share in (0, 0.01, 0.5, 1):
            mask = torch.rand(length) < share
            (found,) = compiled(mask)
            assert found[1 : 1 + found[0]].tolist() == mask.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("shape", [(7, 9), (64, 64), (130, 201), (33, 500), (1100, 1000)], ids=str)
def test_selections_by_a_computed_mask(shape, device):
    """The last shape is so large that the rows after the count are not written."""

    def selections(x):
        return (
            (x > 1).nonzero(),
            x[x < 0],
            x[x[:, 0] > 0],
            x.T[x.T > 2],
            (x.flatten() > 9).nonzero(),
        )

    check(selections, [torch.randn(shape)], device, torch.half, exact=True)


def test_a_large_selection_of_any_size(device):
    model = Function(lambda x: (x.masked_select(x > 0), (x > 0).nonzero()))
    with torch.device(device):
        rows = {0: Dim("rows", max=500_000)}
        compiled = build(model, [torch.randn(400_001, 3)], dynamic_shapes=[(rows,)])
        for count, shift in [(400_001, 0), (1367, -9), (1367, 9), (2, 0)]:
            assert_matches(compiled, model, [torch.randn(count, 3) + shift], exact=True)


def test_any_byte_but_zero_is_true(device):
    """NumPy and Pillow can make such a mask."""
    bytes_ = torch.randint(4, [20_000], dtype=torch.uint8) * 85
    mask = bytes_.to(device).view(torch.bool)

    def uses(x):
        return (
            x.nonzero(),
            x.sum(),
            x.cumsum(0),
            ~x,
            x.float(),
            x == x.flip(0),
            x.argsort(stable=True),
        )

    assert_close(place(build(Function(uses), [mask])(mask), "cpu"), uses(bytes_ != 0))


def test_a_large_selection_skips_its_padding(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_DUMP", str(tmp_path))
    build(Function(lambda x: (x[x > 0], x.nonzero())), [torch.empty(2048, 1024)], target="sm_90")
    assert sum("is_needed" in path.read_text() for path in tmp_path.glob("*.cu")) == 2
