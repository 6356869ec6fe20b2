"""Reads and writes at positions that tensors hold, and what finds such positions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layers.layer import Layer, case, ids, layer
from benchmarks.layers.sweep.draw import Draw, family


@family
def gather(d: Draw) -> Layer:
    x = d.rows()
    rows, width = x.shape
    kind = d.one("rows", "columns", "elements")
    if kind == "elements":
        return case(lambda x, i: x.gather(1, i), x, ids(width, rows, width // 2))
    axis = int(kind == "columns")
    return case(lambda x, i: x.index_select(axis, i), x, ids(x.shape[axis], x.shape[axis]))


@family
def lookup(d: Draw) -> Layer:
    x = d.noise(-1, d.features())
    rows, width = x.shape
    count = d.one(100, rows)
    kind = d.one("embedding", "pairs", "take")
    if kind == "embedding":
        return case(F.embedding, ids(rows, count), x)
    if kind == "take":
        return case(torch.take, x, ids(x.numel(), count, 16))
    return case(lambda x, i, j: x[i, j], x, ids(rows, count, 1), ids(width, count, 16))


@family
def bags(d: Draw) -> Layer:
    rows, width, bag = d.one(1000, 200_000), d.one(16, 64, 100, 256), d.one(1, 8, 100)
    count, module = d.one(64, 4096), nn.EmbeddingBag(rows, width, mode=d.one("sum", "mean", "max"))
    return layer(module, ids(rows, count * bag), torch.arange(count) * bag)


@family
def scatter(d: Draw) -> Layer:
    d.dtype = torch.float
    x, combine = d.noise(-1, d.one(1, 16, 64, 256)), d.one("sum", "mean", "amax", "amin")
    rows = max(len(x) // d.one(2, 30, 1000), 1)

    def reduce(x: Tensor, i: Tensor) -> Tensor:
        return x.new_zeros(rows, x.shape[1]).scatter_reduce(0, i[:, None].expand_as(x), x, combine)

    return case(reduce, x, ids(rows, len(x)))


@family
def indexed_write(d: Draw) -> Layer:
    x = d.rows()
    rows = torch.randperm(len(x))[: len(x) // 3 + 1]
    function = d.one(torch.index_copy, torch.index_add)
    return case(lambda x, i, y: function(x, 0, i, y), x, rows, d.noise(len(rows), x.shape[1]))


@family
def sparse_write(d: Draw) -> Layer:
    x, axis, share = d.rows(), d.one(0, 0, 1), d.one(2, 10, 100)
    index = torch.randperm(x.shape[axis])[: x.shape[axis] // share + 1]
    y = x.index_select(axis, index).flip(1)
    kind = d.one("index_add", "index_fill", "index_put", "scatter", "masked_scatter", "slice")
    if kind == "masked_scatter":
        return case(torch.masked_scatter, x, ids(share, *x.shape[: 1 + axis], *[1][axis:]) == 0, x)
    if kind == "slice":
        return case(lambda x, y: x.slice_scatter(y, axis, 1, 1 + len(index)), x, y)
    if kind == "index_put":
        index = ids(x.shape[axis], len(index))
    writes: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
        "index_add": lambda x, i, y: x.index_add(axis, i, y),
        "index_fill": lambda x, i, y: x.index_fill(axis, i, 1),
        "index_put": lambda x, i, y: torch.ops.aten.index_put(x, [None] * axis + [i], y, True),
        "scatter": lambda x, i, y: x.scatter(axis, i.unsqueeze(1 - axis).expand_as(y), y),
    }
    return case(writes[kind], x, index, y)


@family
def selection(d: Draw) -> Layer:
    x = d.rows()
    k = min(d.one(1, 5, 50, 300), x.shape[1])
    picks: dict[str, Callable[[Tensor], Tensor]] = {
        "topk": lambda x: x.topk(k)[0],
        "kthvalue": lambda x: x.kthvalue(k)[0],
        "median": lambda x: x.median(-1)[0],
    }
    return case(picks[d.one("topk", *picks)], x)


@family
def sort(d: Draw) -> Layer:
    axis = d.one(-1, -1, 0)
    return case(lambda x: tuple(x.sort(dim=axis, stable=True)), d.rows())


@family
def search(d: Draw) -> Layer:
    return case(torch.bucketize, d.rows(), d.noise(d.one(10, 256, 100_000)).sort()[0])


@family
def compaction(d: Draw) -> Layer:
    x, level = d.rows(), d.one(0.0, 2.0)
    x[0, 0] = 3
    picks: dict[str, Callable[[Tensor], Tensor]] = {
        "nonzero": lambda x: (x > level).nonzero(),
        "masked_select": lambda x: x.masked_select(x > level),
        "rows": lambda x: x[x[:, 0] > level],
        "unique": lambda x: torch.unique((x * 64).long()),
        "histc": lambda x: x.float().histc(64, -4, 4),
    }
    return case(d.named(picks), x)
