"""Pointwise work, and what reduces, scans or transforms along an axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layers.layer import Layer, case, ids, layer
from benchmarks.layers.sweep.draw import Draw, family


@family
def activation(d: Draw) -> Layer:
    function: Any = d.one(F.gelu, F.silu, F.mish, F.softplus, F.elu, F.glu)
    return case(function, d.noise(-1, d.features()))


@family
def broadcast(d: Draw) -> Layer:
    x = d.grid()
    shape = d.one((x.shape[1], 1, 1), (len(x), 1, *x.shape[2:]), x.shape[3:])
    return case(d.one(torch.mul, torch.maximum, torch.atan2), x, d.noise(*shape))


@family
def masking(d: Draw) -> Layer:
    x = d.rows()
    mask = d.noise(*x.shape[d.one(0, 1) :]) > 0
    uses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "masked_fill": lambda x, mask: x.masked_fill(mask, -1),
        "where": lambda x, mask: torch.where(mask, x, -x),
        "and": lambda x, mask: mask & (x > 0),
        "tril": lambda x, mask: x.tril(5) * mask,
    }
    return case(d.named(uses), x, mask)


@family
def integers(d: Draw) -> Layer:
    dtype, shape = d.one(torch.uint8, torch.int32, torch.int64), d.rows().shape
    functions = (torch.floor_divide, torch.remainder, torch.bitwise_xor, torch.true_divide)
    function: Any = d.one(*functions)
    return case(function, ids(250, *shape).to(dtype), ids(9, *shape).to(dtype) + 1)


@family
def creation(d: Draw) -> Layer:
    rows, width = d.rows().shape
    tables: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "one_hot": lambda i, rates: F.one_hot(i, width),
        "lengths": lambda i, rates: torch.arange(width, device=i.device) <= i[:, None],
        "sinusoids": lambda i, rates: torch.outer(i, rates).sin(),
    }
    return case(d.named(tables), ids(width, rows), torch.rand(width))


@family
def complex_numbers(d: Draw) -> Layer:
    d.dtype = torch.float
    x, pair = d.noise(-1, d.features(), 2), torch.view_as_complex
    uses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "rotation": lambda x, y: torch.view_as_real(pair(x) * pair(y[0])),
        "product": lambda x, y: (pair(x) * pair(y).conj()).abs(),
        "polar": lambda x, y: torch.view_as_real(torch.polar(x[..., 0], y[..., 0])),
    }
    return case(d.named(uses), x, d.noise(*x.shape))


@family
def fake_quantization(d: Draw) -> Layer:
    d.dtype = torch.float
    x = d.grid()
    if d.one("tensor", "channel") == "tensor":
        return case(lambda x: torch.fake_quantize_per_tensor_affine(x, 2**-5, 3, -128, 127), x)

    def rounded(x: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return torch.fake_quantize_per_channel_affine(x, scales.float(), zeros, 1, -128, 127)

    return case(rounded, x, 2.0 ** -ids(6, x.shape[1]), ids(9, x.shape[1]).int())


@family
def reduction(d: Draw) -> Layer:
    functions = (torch.sum, torch.amax, torch.var, torch.argmax, torch.logsumexp, torch.mean)
    reduce: Any = d.one(*functions)
    axis = d.one(0, 1, -1)
    return case(lambda x: reduce(x, axis), d.grid() if axis == 1 else d.rows())


@family
def summary(d: Draw) -> Layer:
    summaries: dict[str, Callable[[Tensor], Any]] = {
        "norm of all": lambda x: x.norm(),
        "argmin of all": lambda x: x.argmin(),
        "any": lambda x: (x > 1).any(1),
        "count": lambda x: (x > 0).sum(-1),
        "max with indices": lambda x: tuple(x.max(1)),
        "mean of pixels": lambda x: x.mean((2, 3)),
        "std_mean of channels": lambda x: torch.std_mean(x + 1, (0, 2, 3)),
        "prod": lambda x: (1 + x / 16).prod(-2),
    }
    return case(d.named(summaries), d.grid())


@family
def loss(d: Draw) -> Layer:
    x = d.one(d.rows, d.rows, d.grid)()
    function: Any = d.one(F.cross_entropy, F.mse_loss, F.smooth_l1_loss, F.cosine_similarity)
    if function is F.cross_entropy:
        return case(partial(function, reduction="none"), x, ids(x.shape[1], *x[:, 0].shape))
    return case(function, x, d.noise(*x.shape))


@family
def softmax(d: Draw) -> Layer:
    function, axis = d.one(F.softmax, F.log_softmax), d.one(1, -1, -1)
    return case(lambda x: function(x, axis), d.grid() if axis == 1 else d.rows())


@family
def row_norm(d: Draw) -> Layer:
    x = d.noise(-1, d.features())
    return layer(d.one(nn.LayerNorm, nn.RMSNorm)(x.shape[1], 1e-5), x)


@family
def scan(d: Draw) -> Layer:
    axis = d.one(0, -1, -1)
    if d.one("cumsum", "cumsum", "cummax") == "cummax":
        return case(lambda x: x.cummax(axis)[0], d.rows())
    return case(lambda x: x.cumsum(axis), d.rows())


@family
def long_scan(d: Draw) -> Layer:
    scans: dict[str, Callable[[Tensor], Any]] = {
        "cumsum of all": lambda x: x.flatten().cumsum(0),
        "ranks in a mask": lambda x: (x > 0).cumsum(-1),
        "cumprod": lambda x: (1 + x / 256).cumprod(-1),
        "cummin with indices": lambda x: tuple(x.cummin(-1)),
    }
    return case(d.named(scans), d.rows())


@family
def fourier(d: Draw) -> Layer:
    d.dtype = torch.float
    transform = d.one(torch.fft.rfft, torch.fft.fft, torch.fft.rfft2)
    x = d.grid() if transform is torch.fft.rfft2 else d.noise(-1, d.one(64, 400, 1021, 4096, 16000))
    return case(lambda x: transform(x).abs(), x)


@family
def spectrum(d: Draw) -> Layer:
    d.dtype = torch.float
    size, pair = d.one(256, 400, 1024), torch.view_as_complex
    kind = d.one("stft", "irfft", "filter")
    if kind == "irfft":
        x = torch.view_as_real(torch.fft.rfft(d.noise(-1, size)))
        return case(lambda x: torch.fft.irfft(pair(x)), x)
    if kind == "filter":
        return case(lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2, x.shape[2:]), d.grid())
    transform = partial(torch.stft, n_fft=size, hop_length=size // 2, return_complex=True)
    return case(lambda x, w: transform(x, window=w).abs(), d.noise(-1, 48000), d.noise(size))
