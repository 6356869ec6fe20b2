"""A layer with its inputs, and short ways to write one. Tensors are made on the default device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Layer = tuple[nn.Module, tuple[Tensor, ...]]


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any], *modules: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*self.parts, *inputs)


def case(function: Callable[..., Any], *arguments: nn.Module | Tensor) -> Layer:
    """Modules come first, and take the dtype of the first float input, or else float16."""
    modules = [x for x in arguments if isinstance(x, nn.Module)]
    inputs = tuple(x for x in arguments if isinstance(x, Tensor))
    dtype = next((x.dtype for x in inputs if x.is_floating_point()), torch.half)
    return _Call(function, *modules).eval().to(dtype).requires_grad_(False), inputs


def layer(module: nn.Module, *inputs: Tensor) -> Layer:
    return case(lambda module, *inputs: module(*inputs), module, *inputs)


def half(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.half)


def single(*shape: int) -> Tensor:
    return torch.randn(shape)


def ids(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape)
