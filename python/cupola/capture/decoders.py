"""The parts of a transformers model's generation, each as a module on plain tensors."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import EncoderDecoderCache, StaticCache, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from cupola.base.torch_private import MODULE_TABLES, assume
from cupola.base.transformers_private import can_choose_experts
from cupola.capture.rotary import ScaledRotaries
from cupola.generation import caches


class _Part(nn.Module):
    """It has the model's own tables of submodules and tensors, so their names are the model's."""

    _whole: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in MODULE_TABLES}, _whole=model)
        self.training = model.training

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self._whole.forward).parameters

    def decode(
        self, cache: Any, hidden: Tensor | None, hidden_mask: Tensor | None, **given: Any
    ) -> Tensor:
        """The logits for the decoder's `input_ids`, `attention_mask` and `position_ids`."""
        if hidden is not None:
            given = {f"decoder_{name}": value for name, value in given.items()}
            given |= {"encoder_outputs": BaseModelOutput(hidden), "attention_mask": hidden_mask}  # type: ignore[arg-type]
        given |= {"logits_to_keep": 1, "use_cache": True}
        given = {name: value for name, value in given.items() if self.takes(name)}
        logits: Tensor = self._whole(
            **given, **{caches.keyword_of(type(self._whole)): cache}
        ).logits
        return logits


class Encode(_Part):
    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden: Tensor = self._whole.get_encoder()(inputs, attention_mask=mask)[0]
        return hidden


class Cross(_Part):
    """The keys and values of the attention to an encoder's result, which a first step caches."""

    def forward(self, hidden: Tensor) -> list[Tensor]:
        cache = caches.empty(is_encoder_decoder=True)
        tokens = torch.zeros(hidden.shape[0], 1, dtype=torch.int64, device=hidden.device)
        self.decode(cache, hidden, None, input_ids=tokens)
        return caches.tensors_of(cache.cross_attention_cache)


class Step(_Part):
    """Adds tokens to a cache that holds `length` of them, and gives their logits or the last one's.

    `attention_mask` has a column for each place in the cache. A layer with a sliding window keeps
    every token too, as its mask hides the early ones. A mixture of experts is traced in the form
    that transformers calls `experts`, whichever it runs in.
    """

    def __init__(self, model: Any, experts: str = "grouped_mm") -> None:
        super().__init__(model)
        self._experts, self._rotaries = experts, ScaledRotaries(model)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        length: Tensor,
        cache: list[Tensor],
        hidden: Tensor | None = None,
        hidden_mask: Tensor | None = None,
        cross: list[Tensor] | None = None,
    ) -> Tensor:
        assume(input_ids.shape[1] <= attention_mask.shape[1])
        whole: Any = StaticCache(config=self._whole.config, max_cache_len=1)
        whole.layers = [_layer(*pair, length) for pair in zip(cache[::2], cache[1::2], strict=True)]
        if cross is not None:
            filled = caches.empty(is_encoder_decoder=False)
            filled.layers = caches.layers_of(cross)
            whole = EncoderDecoderCache(whole, filled)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        with _traced_experts(self._whole, self._experts), self._rotaries.without_branches():
            logits = self.decode(whole, hidden, hidden_mask, input_ids=input_ids, **given)
        length += input_ids.shape[1]
        return logits


@contextlib.contextmanager
def _traced_experts(model: Any, form: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.compiler.is_exporting() and can_choose_experts(model):
            stack.callback(model.set_experts_implementation, model.get_experts_implementation())
            model.set_experts_implementation(form)
        yield


def _layer(keys: Tensor, values: Tensor, length: Tensor) -> Any:
    layer: Any = StaticLayer(max_cache_len=keys.shape[2])
    layer.keys, layer.values, layer.cumulative_length = keys, values, length.clone()
    layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True
    return layer
