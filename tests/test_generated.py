"""The generated kernels' ways with awkward shapes: transpositions, and a few long rows."""

import pytest
import torch
from ir_text import DTYPES, Compiled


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


def test_long_sum(device):
    x = torch.randint(2**40, (300_007,))
    assert Compiled(TOTAL, device, **LONG)(x)[0] == -x.sum()


def test_only_long_rows_are_split():
    assert len(Compiled(TOTAL, "sm_90", **LONG).steps) == 2
    assert len(Compiled(TOTAL, "sm_90", n=(1, 1000, None)).steps) == 1
    assert len(Compiled(CENTERED.format(kept="1, 1, 3", axes=[0, 1]), "sm_75", **LONG).steps) == 6
