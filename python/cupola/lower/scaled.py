"""Products of FP8 matrices, and those by weights of four bits in PyTorch's packed layouts."""

from collections.abc import Sequence

import torch

from cupola.base.float8 import FLOAT8
from cupola.base.formula import same
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.matmul import contract
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, concat

_BLOCK = 128
_BY_TENSOR, _BY_ROW, _BY_RUN, _BY_SQUARE = 0, 1, 4, 5  # Of `ScalingType`.
# By the instructions that PyTorch uses: the rows in a block of its CPU layout, and whether a byte
# pairs a whole block's halves rather than neighbours.
_CPU_BLOCKS = {"AVX512": (64, True), "AVX2": (32, True)}


@lowers(aten._scaled_mm.default)
def scaled_mm(
    out: Result,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    result_scale: Tensor | None = None,
    *_: object,
) -> Tensor:
    if a.dtype not in FLOAT8 or b.dtype not in FLOAT8:
        raise UnsupportedError("a product of other dtypes than FP8")
    if result_scale is not None and out.dtype in FLOAT8:
        raise UnsupportedError("a scale_result, which PyTorch's kernels do not agree on")
    b, b_scales = b.transpose().reshape([b.shape[1], a.shape[1]]), _as_matrix(b_scales).transpose()
    a_scales = _as_matrix(a_scales)
    if same(a_scales.shape[1], 1) and same(b_scales.shape[1], 1):
        sums = out.builder.add("matmul", [a, b], tf32=0)
        result = sums * _by_block(a_scales, a) * _by_block(b_scales, b).transpose()
    else:
        # Tensor cores keep about as many bits of FP8's sums as TF32 does of these factors.
        dtype = torch.bfloat16 if out.dtype == torch.bfloat16 else torch.float32
        a, b = ((x.widen() * _by_block(s, x)).to(dtype) for x, s in ((a, a_scales), (b, b_scales)))
        result = contract(a, b, tf32=dtype == torch.float32)
    if bias is not None:
        result = result + bias.to(result.dtype)
    if out.dtype in FLOAT8 and out.device.type == "cuda":  # There it saturates.
        return out.builder.add("quantize", [result], out.dtype)
    return out.cast(result)


@lowers(aten._scaled_mm_v2.default)
def scaled_mm_v2(
    out: Result,
    a: Tensor,
    b: Tensor,
    a_scales: Sequence[Tensor],
    a_recipe: list[int],
    _a_swizzle: object,
    b_scales: Sequence[Tensor],
    b_recipe: list[int],
    _b_swizzle: object,
    bias: Tensor | None,
    _dtype: object,
    contracted: list[int],
    *_: object,
) -> Tensor:
    if [axis % 2 for axis in contracted] not in ([], [1, 0]):
        raise UnsupportedError("a sum along other axes than the inner ones")
    by_row, by_column = _by_recipe(a_scales, a_recipe), _by_recipe(b_scales, b_recipe)
    return scaled_mm(out, a, b, by_row, by_column.transpose(), bias)


@lowers(aten._weight_int4pack_mm.default)
def weight_int4pack_mm(out: Result, x: Tensor, tiles: Tensor, group: int, parts: Tensor) -> Tensor:
    """A word has what one lane of a tensor core takes of a row's next 32 weights."""
    if tiles.rank != 4 or tiles.dtype != torch.int32:
        raise UnsupportedError("weights that are not packed for NVIDIA's tensor cores")
    eights, steps, _, words = tiles.shape
    values = _nibbles(tiles, 8).reshape([eights, steps, 8, 4, words, 2, 4])
    values = values.permute([0, 2, 1, 4, 6, 3, 5]).reshape([eights * 8, steps * words * 32])
    return _by_groups(x, values, group, parts)


@lowers(aten._weight_int4pack_mm_for_cpu.default)
def weight_int4pack_mm_for_cpu(
    out: Result, x: Tensor, packed: Tensor, group: int, parts: Tensor
) -> Tensor:
    """Each block of rows lies transposed, and a byte has two rows' weights."""
    rows, depth = packed.shape[0], x.shape[1]
    if not isinstance(rows, int):
        raise UnsupportedError("a dynamic number of outputs")
    block, pairs_halves = _CPU_BLOCKS.get(torch.backends.cpu.get_cpu_capability(), (32, False))

    def blocks(first: int, count: int, height: int, order: list[int]) -> Tensor:
        values = _nibbles(packed.slice(0, first, count * height), 2)
        values = values.reshape([count, depth, height // 2, 2]).permute(order)
        return values.reshape([count * height, depth])

    count, rest = divmod(rows, block)
    pieces = [blocks(0, count, block, [0, 3, 2, 1] if pairs_halves else [0, 2, 3, 1])]
    values = concat([*pieces, blocks(rows - rest, 1, rest, [0, 2, 3, 1])], 0)
    return _by_groups(x, values, group, parts)


def _as_matrix(scales: Tensor) -> Tensor:
    if scales.dtype != torch.float32:
        raise UnsupportedError("scales of other dtypes than float32")
    if scales.rank != 2 and not same(scales.count(range(scales.rank)), 1):
        raise UnsupportedError("scales that are neither a number nor a matrix")
    return scales if scales.rank == 2 else scales.reshape([1, 1])


def _by_recipe(scales: Sequence[Tensor], recipe: list[int]) -> Tensor:
    """The scales of either factor, with the depth last."""
    if recipe in ([_BY_TENSOR], [_BY_ROW]):
        return scales[0].flatten().unsqueeze(1)
    if recipe == [_BY_RUN]:
        return scales[0]
    if recipe == [_BY_SQUARE]:
        return scales[0].transpose()
    raise UnsupportedError("scales for blocks of 16 or 32")


def _by_block(scales: Tensor, x: Tensor) -> Tensor:
    """Scales that broadcast to `x`. There may be some to spare, beyond its last block."""
    for axis, size in enumerate(x.shape):
        if not same(scales.shape[axis], 1) and not same(scales.shape[axis], size):
            scales = scales.repeat_each(axis, _BLOCK).slice(axis, 0, size)
    return scales


def _nibbles(words: Tensor, count: int) -> Tensor:
    """Those of each word along a new last axis, the lowest first."""
    shifts = (words.builder.iota([count]) * 4).to(words.dtype)
    return (words.binary("shift_right", words.unsqueeze(-1), shifts) & 15).to(torch.uint8)


def _by_groups(x: Tensor, values: Tensor, group: int, parts: Tensor) -> Tensor:
    """`parts` is `[depth / group, outputs, 2]`: a scale and an offset."""
    scale, offset = (
        parts.slice(2, index, 1).squeeze(2).transpose().to(x.dtype).repeat_each(1, group)
        for index in range(2)
    )
    return contract(x, (values.to(x.dtype) - 8) * scale + offset)
