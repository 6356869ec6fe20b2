"""Tensors that wrap others, as torchao's do. An engine holds the plain ones inside."""

from collections.abc import Mapping
from typing import Any

import torch


def is_wrapper(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that one is made of: itself, if it wraps none."""
    if not is_wrapper(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    parts = filter(torch.is_tensor, (getattr(tensor, name) for name in names))
    return [inner for part in parts for inner in inner_tensors(part)]


def unwrapped(named: Mapping[str, Any]) -> dict[str, Any]:
    """With each wrapper's plain tensors in its place, under the names that PyTorch gives them."""
    plain = {}
    for key, value in named.items():
        if not is_wrapper(value):
            plain[key] = value
            continue
        owner, dot, name = key.rpartition(".")
        for index, inner in enumerate(inner_tensors(value)):
            plain[f"{owner}{dot}parametrizations.{name}.original{index}"] = inner
    return plain
