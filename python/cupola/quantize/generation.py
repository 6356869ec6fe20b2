"""Quantises the parts of a model for generation, which share their weights."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from cupola.module import CompiledModule
from cupola.quantize.calls import Call, hold_out
from cupola.quantize.observe import observe_model
from cupola.quantize.quantizer import Agreed, Quantizer
from cupola.report.data import Quantization

_NEW_TOKENS = 4  # Enough to see the layers that only a step with one token runs.


class PartCompiler:
    """Is called as `compile` is. The step for prompts must come before that for one token.

    The calls of `calibration` are requests, as `generate` takes them.
    """

    def __init__(
        self, model: Any, quantizer: Quantizer, compile: Callable[..., CompiledModule]
    ) -> None:
        self._model, self._given, self._compile = model, quantizer, compile
        self._of_prompts: Quantization | None = None

    def __call__(self, part: nn.Module, args: Any, kwargs: Any, shapes: Any) -> CompiledModule:
        quantizer, tokens = self._shared, (kwargs or {}).get("input_ids")
        if tokens is None:
            return self._compile(part, args, kwargs, shapes, quantizer=quantizer)
        if self._of_prompts is None:
            held = [] if "hidden" in kwargs else hold_out(self._given.calls)[1]
            quantizer = replace(quantizer, calls=list(_steps(held, kwargs)), warns=True)
        else:  # It has the same weights, and fewer of its activations are quantised.
            quantizer = replace(quantizer, option=replace(quantizer.option, max_error=None))
        compiled = self._compile(part, args, kwargs, shapes, quantizer=quantizer)
        self._of_prompts = self._of_prompts or compiled.report.quantization
        compiled.report = replace(compiled.report, quantization=self._of_prompts)
        return compiled

    @functools.cached_property
    def _shared(self) -> Quantizer:
        def generate(*args: Any, **kwargs: Any) -> None:
            kwargs.pop("labels", None)
            settings = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "disable_compile": True}
            self._model.generate(*args[:1], **kwargs | settings)

        option, seen = self._given.option, hold_out(self._given.calls)[0]
        observed = observe_model(self._model, seen, generate) if seen else None
        return Quantizer(option, (), observed, Agreed(), has_real_examples=False, warns=False)


def _steps(requests: Sequence[Call], example: Mapping[str, Any]) -> Iterator[Call]:
    """The first step of each one's first prompt, which is cut to the example's length."""
    for request in requests:
        given: Any = request.args[0] if request.args else request.kwargs.get("input_ids")
        if not isinstance(given, Tensor):
            request.refuse("it has no input_ids")
        mask = request.kwargs.get("attention_mask")
        prompt = given[0] if mask is None else given[0][mask[0].bool()]
        tokens = prompt[None, : example["input_ids"].shape[1]].long()
        if (count := tokens.shape[1]) > 1:
            own = {"input_ids": tokens, "position_ids": example["position_ids"][:, :count]}
            yield Call(request.number, (), {**example, **own})
