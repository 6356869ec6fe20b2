"""A transformers model's `forward`, and its encoder's, on the engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from cupola.errors import InputError, UnsupportedError
from cupola.generation import caches
from cupola.generation.decoding import Decoding, Layout
from cupola.module import CompiledModule

_WITHOUT_EFFECT = (
    *("return_dict", "use_cache", "logits_to_keep", *caches.KEYWORDS),
    *("tokenizer", "assistant_tokenizer"),  # generate() uses these, and then passes them on.
)


@dataclass
class Forward:
    """Takes the arguments of each by name.

    Attributes:
        modules: The "step", and for an encoder-decoder also "encode" and "cross". One that was
            built for a GPU has the "greedy" and "sample" of `choice`.
        source: The name of the encoder's input.
        keyword: The name of the cache.
    """

    modules: dict[str, CompiledModule]
    layout: Layout
    source: str
    keyword: str

    @property
    def device(self) -> torch.device:
        executor = self.modules["step"]._executor
        if executor.device is None:
            executor.run()  # Raises the error that says where it can run.
        return torch.device(str(executor.device))

    @property
    def prefix(self) -> str:
        """Of the names of the decoder's arguments."""
        return "decoder_" if "encode" in self.modules else ""

    def encoder(self, given: Mapping[str, Any]) -> Any:
        _refuse_others(given, self.source, "attention_mask")
        inputs = given[self.source].to(self.device)
        if self.source != "input_ids":
            self.layout.check(len(inputs), 1)
            return BaseModelOutput(last_hidden_state=self.modules["encode"](inputs))
        self.layout.check(inputs.shape[0], inputs.shape[-1], "tokens of input")
        hidden = self.modules["encode"](inputs.long(), self._mask_for(inputs, given))
        return BaseModelOutput(last_hidden_state=hidden)

    def model(self, given: Mapping[str, Any]) -> Any:
        cache = cache_in(given)
        if cache is None and given.get("use_cache") is not False:
            cache = caches.empty(bool(self.prefix))
        decoding, logits = self.decode(given, cache)
        if cache is not None:
            caches.show(decoding, cache)
        output = Seq2SeqLMOutput if self.prefix else CausalLMOutputWithPast
        result = output(logits=logits, **{self.keyword: cache})
        return result.to_tuple() if given.get("return_dict") is False else result

    def decode(
        self, given: Mapping[str, Any], cache: Any = None, longest: int = 0
    ) -> tuple[Decoding, Tensor]:
        """Feeds the decoder's tokens, after those that `cache` holds. All may reach `longest`."""
        names = [self.prefix + name for name in ("input_ids", "attention_mask", "position_ids")]
        _refuse_others(given, *names, self.source, "attention_mask", "encoder_outputs")
        tokens, mask, positions = map(given.get, names)
        if not isinstance(tokens, Tensor) or tokens.dim() != 2 or tokens.is_floating_point():
            raise InputError(f"'{names[0]}' must be a matrix of integers, with a row a sequence")
        kept = given.get("logits_to_keep", 0)
        if not isinstance(kept, int):
            raise UnsupportedError("a compiled model takes only a number as 'logits_to_keep'")
        decoding = caches.decoding_behind(cache) or self._decoding(len(tokens), given, cache)
        decoding.expect(longest)
        return decoding, decoding.feed(tokens, mask, positions, kept or tokens.shape[1])[:, -kept:]

    def _decoding(self, batch: int, given: Mapping[str, Any], cache: Any) -> Decoding:
        length = 0
        if cache is not None:
            caches.check_is_plain(cache)
            length = cache.get_seq_length()
        source = self._source(given, cache if length else None) if self.prefix else {}
        decoding = Decoding(self.modules["step"], self.layout, batch, self.device, source)
        if length:
            decoding.resume(caches.tensors_of(caches.own_part(cache)), length)
        return decoding

    def _source(self, given: Mapping[str, Any], filled: Any) -> dict[str, Any]:
        encoded = given.get("encoder_outputs")
        if encoded is None:
            encoded = self.encoder(
                {name: given.get(name) for name in (self.source, "attention_mask")}
            )
        hidden = encoded[0].to(self.device)
        self.layout.check(len(hidden), 1)
        if filled is None:
            cross = self.modules["cross"](hidden)
        else:
            cross = [x.contiguous() for x in caches.tensors_of(filled.cross_attention_cache)]
        mask = self._mask_for(hidden, given) if self.source == "input_ids" else None
        return {"hidden": hidden, "hidden_mask": mask, "cross": cross}

    def _mask_for(self, inputs: Tensor, given: Mapping[str, Any]) -> Tensor:
        mask: Tensor | None = given.get("attention_mask")
        if mask is None:
            return inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
        return mask.to(self.device, torch.bool)


def cache_in(given: Mapping[str, Any]) -> Any:
    return next((given[name] for name in caches.KEYWORDS if given.get(name) is not None), None)


def refuse(what: str, /, *_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "a model that is compiled for generation takes tokens and gives logits, so it cannot serve "
        f"{what}: use the original model for that"
    )


def _refuse_others(given: Mapping[str, Any], *taken: str) -> None:
    for name, value in given.items():
        # A model that could also read images is given an empty dict of them.
        is_absent = value is None or value is False or (isinstance(value, dict) and not value)
        if not (is_absent or name in taken or name in _WITHOUT_EFFECT):
            refuse(f"'{name}'")
