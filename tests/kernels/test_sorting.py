"""Sorts, selections and searches, at seeded random shapes that suit each of their methods."""

import math
import random

import pytest
import torch
from support.harness import Function, assert_matches, build, check
from support.ir_text import DTYPES, Compiled
from support.tuning import assert_all_right

import cupola


def ranking(dtype, rows, length, first, count, descending, results="%values, %indices"):
    shape = f"[{rows}, {count}]"
    return f"""
        %x: {dtype}[{rows}, {length}] = input(index=0)
        %indices: i64{shape} = sort(%x, descending={int(descending)}, ranks=[{first}, {count}])
        %rows: i64{shape} = iota(axis=0)
        %values: {dtype}{shape} = gather(%x, %rows, %indices)
        return {results}
    """


def keys(dtype, rows, length):
    """Rows in turn of any bits, of noise, of many ties, of one value, and in order."""
    kind = DTYPES[dtype]
    if kind == torch.bool:
        return torch.rand(rows, length) < torch.rand(rows, 1)
    x = torch.randint(256, (rows, length * kind.itemsize), dtype=torch.uint8).view(kind)
    x[1::5] = (torch.randn(x[1::5].shape) * 30).to(kind)
    ties = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0] if kind.is_floating_point else []
    ties = torch.tensor(ties or [torch.iinfo(kind).min, 0, torch.iinfo(kind).max], dtype=kind)
    x[2::5] = ties[torch.randint(len(ties), x[2::5].shape)]
    x[3::5] = ties[0]
    x[4::5] = x[4::5].sort().values
    return x


def assert_ranked(results, x, first, count, descending):
    values, indices = (
        y[:, first : first + count] for y in x.sort(stable=True, descending=descending)
    )
    for result in results:
        if result.dtype == torch.int64 and (x.dtype != torch.int64 or result is results[1]):
            assert torch.equal(result, indices)
        else:
            torch.testing.assert_close(result, values, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(result[values == 0].signbit(), values[values == 0].signbit())


def whole(low, high):
    return lambda rng: (n := rng.randint(low, high), 0, n)


def best(low, high, fewest, most):
    return lambda rng: (rng.randint(low, high), 0, rng.randint(fewest, most))


def one_rank(low, high):
    return lambda rng: (n := rng.randint(low, high), rng.randrange(n // 2, n), 1)


# Each gives a length, a first rank and a count.
PROBLEMS = {
    "network in part of a warp": whole(1, 30),
    "network in a warp": whole(33, 128),
    "network in a block": whole(300, 4096),
    "most ranks of a network": lambda rng: (n := rng.randint(20, 200), 3, n - 5),
    "radix in few tiles": whole(8200, 12_000),
    "radix in many tiles": whole(70_000, 80_000),
    "most ranks of a radix sort": lambda rng: (n := rng.randint(8200, 9000), 7, n - 100),
    "best by a warp": best(64, 256, 2, 32),
    "best by a block": best(3000, 8000, 33, 1500),
    "best of whole runs": lambda rng: (16 * rng.randint(20, 400), 0, rng.randint(1, 64)),
    "one rank by a warp": one_rank(33, 256),
    "one rank by a block": one_rank(600, 8000),
    "best from parts": best(17_000, 40_000, 2, 200),
    "best by a sieve": best(17_000, 30_000, 4100, 8500),
    "one rank by a sieve": one_rank(17_000, 40_000),
}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("seed", range(3))
def test_ranks_are_those_of_a_stable_sort(device, problem, seed):
    rng = random.Random(f"{problem} {seed}")
    dtype = rng.choice(
        [["f32", "i32"], ["f16", "bf16", "i16"], ["f64", "i64", "i8", "u8", "bool"]][seed]
    )
    length, first, count = PROBLEMS[problem](rng)
    rows, descending = rng.randint(5, 5 + 3000 // length), rng.random() < 0.5
    results = (
        "%values, %indices"
        if dtype == "i64"
        else rng.choice(["%values", "%indices", "%values, %indices"])
    )
    compiled = Compiled(ranking(dtype, rows, length, first, count, descending, results), device)
    x = keys(dtype, rows, length)
    assert_ranked(compiled(x), x, first, count, descending)


@pytest.mark.parametrize(
    ("first", "count", "usual"),
    [
        ("0", "n", 20),
        ("0", "9", 100),
        ("0", "9", 20_000),
        ("n // 2", "1", 100),
        ("n // 2", "1", 20_000),
        ("0", "n // 3", 20_000),
    ],
)
def test_ranks_of_any_length(device, first, count, usual):
    text = ranking("f32", "rows", "n", first, count, True)
    compiled = Compiled(text, device, rows=(0, 5, 9), n=(9, usual, 50_000))
    for rows, n in [(0, 9), (5, 9), (6, 33), (5, 1100), (5, 8195), (3, 24_577)]:
        x = keys("f32", rows, n)
        assert_ranked(compiled(x), x, *(eval(each, {"n": n}) for each in (first, count)), True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dtype", "length"), [("i32", 8200), ("i64", 4100), ("i64", 150_001)])
def test_long_rows_of_integers_in_any_span(device, dtype, length, descending):
    """Each span takes the radix sort another number of passes."""
    compiled = Compiled(ranking(dtype, 2, length, 0, length, descending), device)
    limits = torch.iinfo(DTYPES[dtype])
    spans = [(5, 5), (-100, 155), (-100, 156), (limits.min, limits.min + 70_000)]
    spans += [(limits.max - 1 - 2**bits, limits.max - 1) for bits in range(23, limits.bits, 8)]
    for least, most in [*spans, (limits.min, limits.max - 1)]:
        x = torch.randint(least, most + 1, (2, length), dtype=DTYPES[dtype])
        x[0, 0], x[1, -1] = most, least
        assert_ranked(compiled(x), x, 0, length, descending)


@pytest.mark.gpu
def test_every_candidate_agrees(tried):
    for problem in [(300, 3000, 0, 3000), (600, 9000, 0, 20), (3, 40_000, 20_000, 1)]:
        compiled, x = (
            Compiled(ranking("f16", *problem, False), "cuda", level=3),
            keys("f16", *problem[:2]),
        )
        assert_ranked(compiled(x), x, *problem[2:], False)
    candidates = tried()
    assert_all_right(candidates)
    methods = {each["config"]["method"] for each in candidates}
    assert methods == {"network", "radix", "team", "parts", "sieve"}


def test_sorted_values_come_from_the_kernel_that_sorts():
    model = Function(lambda x: (*x.topk(5), x.sort(descending=True).values * 1))
    compiled = build(model, [torch.randn(4, 3, 200)], target="sm_90")
    assert [kernel.tactic for kernel in compiled.report.kernels] == ["sort", "sort"]


def test_selections_along_any_axis(device):
    def select(x):
        return (
            (*x.topk(4, 1), *x.topk(3, 0, largest=False), *x.topk(0), x.topk(7).values.softmax(-1)),
            (*x.kthvalue(30, 1, keepdim=True), *x.median(1), x.median(), x.argsort(1)),
        )

    check(select, [torch.randperm(5 * 70 * 9).view(5, 70, 9) / 64], device)


@pytest.mark.parametrize("seed", range(6))
def test_search_probes_as_eager_does(device, seed):
    rng = random.Random(seed)
    dtype = [torch.float32, torch.float16, torch.int64, torch.float64, torch.uint8, torch.float32][
        seed
    ]
    outer, count = (
        ([], rng.randint(140_000, 200_000)) if seed % 2 else ([3, 2], rng.randint(1, 300))
    )
    rows = (torch.rand(*outer, rng.randint(9, [200, 20_000][seed // 3])) * 250).to(dtype).sort()[0]
    values = (torch.rand(*outer, count) * 255).round().to(dtype)
    if dtype.is_floating_point:
        rows[..., -9:] = values[..., ::7] = math.nan

    def search(rows, values):
        return torch.searchsorted(rows, values), torch.searchsorted(
            rows, values, right=True, out_int32=True
        )

    check(search, [rows, values], device, exact=True)


def test_search_of_any_size_and_mixed_dtypes(device):
    model = Function(lambda x, edges: (torch.bucketize(x, edges), torch.bucketize(2.5, edges)))
    sizes = [((1, 2), (70_000, 2), (99_999, 2)), ((2,), (100,), (5000,))]
    inputs = [
        cupola.Input(min_shape=a, opt_shape=b, max_shape=c, dtype=dtype, device=device)
        for (a, b, c), dtype in zip(sizes, [torch.float32, torch.int32], strict=True)
    ]
    compiled = build(model, inputs)
    for count, length in [(1, 2), (500, 100), (3000, 4999)]:
        edges = torch.randint(-50, 50, (length,), dtype=torch.int32).sort()[0]
        x = torch.randn(count, 2) * 30
        assert_matches(compiled, model, [x.to(device), edges.to(device)], exact=True)


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", "f64"), ("sm_120", "bf16")])
def test_every_method_compiles(target, dtype):
    for length, first, count in [(4096, 0, 4096), (20_000, 0, 100), (40_000, 0, 9000)]:
        compiled = Compiled(ranking(dtype, 2, length, first, count, True), target)
        assert set(compiled.steps) == {"sort gather"}
