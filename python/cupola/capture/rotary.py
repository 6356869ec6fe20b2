"""Rotary embeddings whose frequencies follow the last position, in a form that exports.

For the types "dynamic" and "longrope", transformers branches on that position, or writes to a
buffer. Here the module itself gives its frequencies on either side of the branch beforehand.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

LayerType = str | None
"""None in a module that has the same frequencies for all layers."""


@dataclass(frozen=True)
class _Frequencies:
    """`short` serves the first `limit` positions. "dynamic" has no one set for the others."""

    limit: int
    short: Tensor
    long: Tensor | None

    def for_positions(self, position_ids: Tensor) -> Tensor:
        last = position_ids.amax().reshape(1)
        if self.long is None:  # A later position is then an index out of range, and is reported.
            return self.short * self.short.new_ones(self.limit)[last]
        return torch.where(last < self.limit, self.short, self.long)


class ScaledRotaries:
    """Those among a model's modules. One whose `forward` was replaced is traced as it is."""

    def __init__(self, model: nn.Module) -> None:
        self._scaled = [
            (module, {layer: _frequencies(module, layer) for layer in layers})
            for module in model.modules()
            if (layers := [x for x, kind in _kinds(module).items() if _is_scaled(kind)])
            and "forward" not in vars(module)
        ]

    @contextlib.contextmanager
    def without_branches(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, by_layer in self._scaled if torch.compiler.is_exporting() else ():
                forward = functools.partial(_forward, module, by_layer)
                stack.enter_context(mock.patch.dict(vars(module), forward=forward))
            yield


def _kinds(module: Any) -> Mapping[LayerType, str]:
    kinds = getattr(module, "rope_type", {}) if hasattr(module, "original_max_seq_len") else {}
    return {None: kinds} if isinstance(kinds, str) else kinds


def _is_scaled(kind: str) -> bool:
    return kind in ("dynamic", "longrope")


def _buffer_for(layer: LayerType) -> str:
    return f"{layer}_inv_freq" if layer else "inv_freq"


def _frequencies(module: Any, layer: LayerType) -> _Frequencies:
    def after(position: int) -> Tensor:
        twin = copy.deepcopy(module)
        x = twin.get_buffer(_buffer_for(layer))
        twin(x, torch.tensor([[position]], device=x.device), *[layer] if layer else [])
        found: Tensor = twin.get_buffer(_buffer_for(layer)).float()
        return found

    if _kinds(module)[layer] == "dynamic":
        return _Frequencies(module.original_max_seq_len, after(0), None)
    parameters = module.config.rope_parameters
    limit = (parameters[layer] if layer else parameters)["original_max_position_embeddings"]
    return _Frequencies(limit, after(0), after(limit))


def _forward(
    module: Any,
    by_layer: Mapping[LayerType, _Frequencies],
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The module's own, with the frequencies given and no rule for changing them."""
    given: dict[str, object] = {
        _buffer_for(layer): each.for_positions(position_ids) for layer, each in by_layer.items()
    }
    kinds = {**_kinds(module), **dict.fromkeys(by_layer, "default")}
    with mock.patch.dict(vars(module), given, rope_type=kinds.get(None, kinds)):
        return type(module).forward(module, x, position_ids, *args, **kwargs)
