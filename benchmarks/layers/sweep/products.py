"""Matrix products, and the layers that are made of them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layers.layer import Layer, case, ids, layer
from benchmarks.layers.sweep.draw import Draw, family


@family
def linear(d: Draw) -> Layer:
    rows, depth = d.one(1, 8, 77, 512, 4096), d.features()
    return layer(nn.Linear(depth, min(d.width(), 2**25 // rows)), d.noise(rows, depth))


@family
def batched_product(d: Draw) -> Layer:
    m, k, n = (d.one(4, 16, 49, 64, 197, 512) for _ in range(3))
    batch = max(d.elements // max(m * k, k * n, m * n), 1)
    return case(torch.bmm, d.noise(batch, m, k), d.noise(batch, k, n))


@family
def contraction(d: Draw) -> Layer:
    formula = d.one("ij,j->i", "i,ij->j", "ij,ij->i", "ij,ik->jk", "bij,bj->bi", "bij,ki->bkj")
    sizes = {axis: d.features() for axis in "ijk"}
    *operands, result = formula.replace("->", ",").split(",")
    longest = "b" if "b" in formula else "i"
    sizes[longest] = 1
    largest = max(math.prod(sizes[axis] for axis in axes) for axes in [*operands, result])
    sizes[longest] = max(d.elements // largest, 1)
    a, b = (d.noise(*(sizes[axis] for axis in axes)) for axes in operands)
    return case(lambda a, b: torch.einsum(formula, a, b).contiguous(), a, b)


@family
def narrow_product(d: Draw) -> Layer:
    rows, depth, width = d.one(24, 200, 4096), d.one(256, 1024, 4096), d.one(64, 768, 11008)
    x, weight = d.noise(rows, depth), d.noise(width, depth)
    if d.one("int8", "fp8") == "int8":
        x, weight = (30 * x).to(torch.int8), (30 * weight).to(torch.int8)
        return case(lambda x, weight: torch._int_mm(x, weight.T), x, weight)

    def product(scale: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype == torch.double:  # The reference, which the op cannot give.
            return x @ weight.T * scale * scale
        return torch._scaled_mm(x, weight.T, scale, scale, out_dtype=torch.bfloat16)

    return case(product, torch.tensor(0.5), *(y.to(torch.float8_e4m3fn) for y in (x, weight)))


@family
def experts(d: Draw) -> Layer:
    d.dtype = torch.bfloat16
    count, rows = d.one(8, 32, 128), d.one(8, 512, 8192)
    depth, width = d.one(512, 2048), d.one(256, 768)
    ends = (ids(count, rows) <= torch.arange(count)[:, None]).sum(1).int()

    def product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if x.dtype == torch.double:  # The reference, which the op cannot give.
            parts = zip(x.tensor_split(ends[:-1].tolist()), weights, strict=True)
            return torch.cat([part @ weight.T for part, weight in parts])
        return torch._grouped_mm(x, weights.mT, ends)

    return case(product, d.noise(rows, depth), d.noise(count, width, depth), ends)


@family
def distances(d: Draw) -> Layer:
    d.dtype = torch.float
    points, width, p = d.one(100, 2000), d.one(3, 64, 512), d.one(1.0, 2.0)
    return case(lambda a, b: torch.cdist(a, b, p), d.noise(points, width), d.noise(points, width))


@family
def attention(d: Draw) -> Layer:
    keys, size, heads = d.one(49, 197, 1024, 4096), d.one(32, 64, 80, 128, 320), d.one(1, 8, 32)
    queries = d.one(1, 16, keys, keys)
    causal = queries == keys and d.one(False, True)
    batch = max(d.elements // (keys * heads * max(size, queries // 8)), 1)
    q, k, v = (d.noise(batch, heads, length, size) for length in (queries, keys, keys))
    return case(partial(F.scaled_dot_product_attention, is_causal=causal), q, k, v)


@family
def masked_attention(d: Draw) -> Layer:
    keys, size, group = d.one(77, 256, 1500), d.one(64, 128), d.one(1, 4)
    queries, batch = d.one(1, 100, keys), max(d.elements // (keys * 16 * max(size, keys // 8)), 1)
    q, k, v = (
        d.noise(batch, *shape, size) for shape in [(16, queries), *[(16 // group, keys)] * 2]
    )
    masks = {"padding": d.noise(batch, 1, 1, keys) > -1, "bias": d.noise(1, 16, queries, keys)}
    attend = partial(F.scaled_dot_product_attention, enable_gqa=group > 1)
    return case(attend, q, k, v, d.named(masks))


@family
def recurrent(d: Draw) -> Layer:
    kind, width, both = d.one(nn.LSTM, nn.GRU, nn.RNN), d.one(64, 256, 640), d.one(False, True)
    x = d.noise(d.one(20, 100, 500), d.one(1, 16, 128), width)
    return case(lambda m, x: m(x)[0], kind(width, width, d.one(1, 2), bidirectional=both), x)


@family
def cell(d: Draw) -> Layer:
    kind, width = d.one(nn.LSTMCell, nn.GRUCell, nn.RNNCell), d.features()
    batch = d.one(1, 32, 1024)
    x, h, c = (d.noise(batch, width) for _ in range(3))
    if kind is nn.LSTMCell:
        return case(lambda m, x, h, c: m(x, (h, c)), kind(width, width), x, h, c)
    return layer(kind(width, width), x, h)
