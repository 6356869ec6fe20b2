"""Steps of language models in plain PyTorch, and layers with narrow weights, for a few rows."""

import math

import torch
import torch.nn.functional as F
from torch import nn, randn


def turn_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def turn_neighbours(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def norm(width, kind=nn.RMSNorm):
    module = kind(width, eps=1e-5)
    for parameter in module.parameters():
        parameter.data += 0.2 * randn(width)
    return module


class Block(nn.Module):
    """`style` is "llama"; "qwen", with a norm for each head; "gemma", with norms after the layers
    too; "gpt", with one layer for Q, K and V; or "fused", with one for the gate and its partner."""

    def __init__(self, style, width, hidden, heads, groups, depth, linear=nn.Linear):
        super().__init__()
        self.style, self.depth, bias = style, depth, style == "gpt"
        self.sizes = [heads * depth, groups * depth, groups * depth]
        kind = nn.LayerNorm if style == "gpt" else nn.RMSNorm
        self.norms = nn.ModuleList(norm(width, kind) for _ in range(4 if style == "gemma" else 2))
        self.head_norms = nn.ModuleList(norm(depth) for _ in "qk" if style in ("qwen", "gemma"))
        sizes = [sum(self.sizes)] if style in ("gpt", "fused") else self.sizes
        self.qkv = nn.ModuleList(linear(width, size, bias) for size in sizes)
        self.out, self.down = linear(self.sizes[0], width, bias), linear(hidden, width, bias)
        sizes = {"gpt": [hidden], "fused": [2 * hidden]}.get(style, [hidden, hidden])
        self.up = nn.ModuleList(linear(width, size, bias) for size in sizes)

    def attend(self, x, keys, values, place, mask, angles):
        parts = [layer(x) for layer in self.qkv]
        parts = parts[0].split(self.sizes, -1) if len(parts) == 1 else parts
        q, k, v = (part.unflatten(-1, (-1, self.depth)) for part in parts)
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if self.style != "gpt":
            turn = turn_neighbours if self.style == "fused" else turn_halves
            q, k = turn(q, *angles), turn(k, *angles)
        keys.index_copy_(2, place, k)
        values.index_copy_(2, place, v)
        y = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))

    def feed(self, x):
        if self.style == "gpt":
            return self.down(F.gelu(self.up[0](x)))
        parts = [layer(x) for layer in self.up]
        gate, partner = parts[0].chunk(2, -1) if len(parts) == 1 else parts
        return self.down(F.silu(gate) * partner)

    def forward(self, x, *cache):
        after = self.norms[2:] or [nn.Identity()] * 2
        x = x + after[0](self.attend(self.norms[0](x), *cache))
        return x + after[1](self.feed(self.norms[1](x)))


class Step(nn.Module):
    """It takes a row for each sequence, a position, and each layer's keys and values."""

    def __init__(self, style, layers=1, width=384, hidden=520, heads=6, groups=2, depth=64, **more):
        super().__init__()
        sizes = width, hidden, heads, groups, depth
        self.blocks = nn.ModuleList(Block(style, *sizes, **more) for _ in range(layers))
        self.register_buffer("rates", 0.9 ** torch.arange(depth // 2))
        self.width, self.groups, self.depth = width, groups, depth
        self.requires_grad_(False).eval()

    def inputs(self, batch, position=5, capacity=24):
        shape = batch, self.groups, capacity, self.depth
        caches = [randn(shape) for _ in range(2 * len(self.blocks))]
        return randn(batch, 1, self.width), torch.tensor([position]), caches

    def forward(self, x, place, caches):
        mask = torch.arange(caches[0].shape[2], device=x.device) <= place
        angles = (self.rates.float()[:, None] @ place.float()[None]).T
        angles = torch.cat([angles, angles], -1)
        angles = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block, keys, values in zip(self.blocks, caches[::2], caches[1::2], strict=True):
            x = block(x, keys, values, place, mask[None, None, None], angles)
        return x


RANGES = {"i8": (-128, 128), "u8": (0, 256), "i4": (-8, 8), "u4": (0, 16)}
FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Narrow(nn.Module):
    """A layer whose weights are (stored - zero) * scale + offset, with parts for each `group`."""

    def __init__(
        self, inputs, outputs, bias=False, kind="i8", group=None, zero=False, offset=False
    ):
        super().__init__()
        self.group = group or inputs
        shape, parts = (outputs, inputs), (outputs, inputs // self.group, 1)
        if kind in FP8:
            stored, spread = (randn(shape) * 4).to(FP8[kind]), 4
        else:
            dtype = torch.uint8 if kind[0] == "u" else torch.int8
            stored = torch.randint(*RANGES[kind], shape, dtype=dtype)
            spread = (RANGES[kind][1] - RANGES[kind][0]) / 3
        self.stored = nn.Buffer(stored)
        self.scale = nn.Buffer((1 + torch.rand(parts)) / (spread * math.sqrt(inputs)))
        self.zero = nn.Buffer(stored[:, :: self.group, None].clone()) if zero else None
        self.offset = nn.Buffer(self.scale * randn(parts)) if offset else None
        self.bias = nn.Buffer(randn(outputs)) if bias else None

    def _apply(self, function, recurse=True):
        """A module's `to` would widen FP8."""
        stored = self.stored
        super()._apply(function, recurse)
        self.stored = stored.to(self.scale.device)
        return self

    def forward(self, x):
        weights = self.stored.to(x.dtype).unflatten(1, (-1, self.group))
        if self.zero is not None:
            weights = weights - self.zero.to(x.dtype)
        weights = weights * self.scale
        if self.offset is not None:
            weights = weights + self.offset
        return F.linear(x, weights.flatten(1), self.bias)
