"""Triton kernels as users write them, and functions that call them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton


@triton.jit
def axpy_kernel(x, y, out, count, scale, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, at < count) * scale
    if y is not None:
        total += tl.load(y + at, at < count)
    tl.store(out + at, total, at < count)


def by_blocks(count):
    return lambda meta: (triton.cdiv(count, meta["BLOCK"]),)


def axpy(x, y=None, out=None, scale=0.5):
    out = torch.empty_like(x) if out is None else out
    axpy_kernel[by_blocks(x.numel())](x, y, out, x.numel(), scale, BLOCK=128, num_warps=2)
    return out


@triton.jit
def moments_kernel(x, sums, peaks, stride, width, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + at, at < width, 0)
    tl.store(sums + row, tl.sum(values))
    tl.store(peaks + row, tl.argmax(values, 0))


def moments(x):
    """Two results of two dtypes, from rows that may be a slice."""
    rows, width = x.shape
    sums, peaks = x.new_empty(rows), x.new_empty(rows, dtype=torch.int64)
    moments_kernel[(rows,)](x, sums, peaks, x.stride(0), width, triton.next_power_of_2(width))
    return sums, peaks


@triton.jit
def walk_kernel(pointers, count, flips: tl.int1, FUNCTION: tl.constexpr, DTYPE: tl.constexpr):
    """A loop carries both pointers, of which it writes through one."""
    source, target = pointers
    for _ in range(count):
        value = FUNCTION(tl.load(source)).to(DTYPE)
        tl.store(target, tl.where(flips, -value, value))
        source += 1
        target += 1


@triton.jit
def doubled(x):
    return 2 * x


def walk(x):
    out = torch.empty_like(x)
    walk_kernel[(1,)]((x, out), x.numel(), True, doubled, tl.float32)
    return out


@triton.jit
def count_kernel(ids, counts):
    tl.atomic_add(counts + tl.load(ids + tl.program_id(0)), 1)


def histogram(ids, counts):
    count_kernel[(ids.numel(),)](ids, counts)
    return counts


@triton.autotune(
    [triton.Config({"BLOCK": size}, num_warps=warps) for size, warps in ((16, 2), (32, 4))],
    key=["rows"],
)
@triton.heuristics({"IS_WHOLE": lambda given: given["DEPTH"] % given["BLOCK"] == 0})
@triton.jit
def product_kernel(
    a, b, out, rows, DEPTH: tl.constexpr, BLOCK: tl.constexpr, IS_WHOLE: tl.constexpr
):
    """`b` is square."""
    tl.static_assert(IS_WHOLE)
    down = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    across = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inner = tl.arange(0, DEPTH)
    left = tl.load(a + down * DEPTH + inner[None, :], down < rows, 0)
    right = tl.load(b + inner[:, None] * DEPTH + across)
    tl.store(out + down * DEPTH + across, tl.dot(left, right), down < rows)


@triton_op("cupola_tests::product", mutates_args=())
def product(a: Tensor, b: Tensor) -> Tensor:
    out, (rows, depth) = torch.empty_like(a), a.shape

    def grid(meta):
        return triton.cdiv(rows, meta["BLOCK"]), depth // meta["BLOCK"]

    wrap_triton(product_kernel)[grid](a, b, out, rows, depth)
    return out


@triton_op("cupola_tests::halve", mutates_args={"x"})
def halve(x: Tensor) -> None:
    wrap_triton(axpy_kernel)[by_blocks(x.numel())](x, None, x, x.numel(), 0.5, BLOCK=128)


@triton.jit
def add_rows_kernel(first, second, stride, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(second + at, tl.load(first + at) + tl.load(first + 2 * stride + at))


@triton_op("cupola_tests::add_rows", mutates_args=())
def add_rows(x: Tensor) -> Tensor:
    """The kernel reads past the view that it is given."""
    both = x * 2
    wrap_triton(add_rows_kernel)[(1,)](both[0], both[1], both.stride(0), BLOCK=x.shape[1])
    return both


@halve.register_kernel("cpu")
def _(x):
    x.mul_(0.5)


@triton.jit
def laundered_kernel(x, out):
    address = (out.to(tl.int64) + 4 * tl.program_id(0)).to(out.dtype)
    tl.store(address, tl.load(x + tl.program_id(0)) + 1)


def laundered(x, wrap=lambda kernel: kernel):
    """It cannot be a step, as nothing shows what it writes."""
    out = torch.empty_like(x)
    wrap(laundered_kernel)[(x.numel(),)](x, out)
    return out


@triton_op("cupola_tests::laundered", mutates_args=())
def laundered_op(x: Tensor) -> Tensor:
    return laundered(x, wrap_triton)


@triton.jit
def tiles_kernel(x, out, rows, WIDTH: tl.constexpr):
    """On Hopper its descriptors take scratch memory."""
    source = tl.make_tensor_descriptor(x, [rows, WIDTH], [WIDTH, 1], [8, WIDTH])
    target = tl.make_tensor_descriptor(out, [rows, WIDTH], [WIDTH, 1], [8, WIDTH])
    target.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]) * 3)


def tiles(x):
    out = torch.empty_like(x)
    tiles_kernel[(triton.cdiv(x.shape[0], 8),)](x, out, *x.shape)
    return out


def allocate_scratch():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
