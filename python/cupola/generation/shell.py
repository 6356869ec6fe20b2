"""A transformers model with no weights, whose `forward` runs on the engines.

All of `generate()` is then the model's own, be that a beam search or Whisper's timestamps.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin

from cupola.base import transformers_private
from cupola.base.transformers_private import BETWEEN_STEPS, SAMPLE
from cupola.generation import choice, loop
from cupola.generation.forward import Forward, cache_in, refuse


def shell_of(cls: Any, config: Any, forward: Forward) -> Any:
    transformers_private.use_plain_attention(config)  # Any other may need a package.
    with torch.device("meta"):
        shell = cls(config).eval()
    for name, module in shell.named_modules():
        if not any(module.children()):  # generate() may call one itself, as to encode an image.
            module.forward = functools.partial(refuse, f"a call of '{name}'")
    # A model that has its own of these does more between two steps than `loop` would.
    names = (SAMPLE, *BETWEEN_STEPS)
    has_usual_steps = all(getattr(cls, x) is getattr(GenerationMixin, x) for x in names)
    members = {
        "__module__": cls.__module__,
        "device": property(lambda _: forward.device),
        "dtype": property(lambda _: config.dtype),
        **({SAMPLE: _sample} if has_usual_steps else {}),
    }
    shell.__class__ = type(cls.__name__, (cls,), members)
    shell.forward, shell.engines = _by_name(shell.forward, forward.model), forward
    if config.is_encoder_decoder:
        encoder = shell.get_encoder()
        encoder.forward = _by_name(encoder.forward, forward.encoder)
    return shell


def _by_name(method: Any, serve: Callable[[Mapping[str, Any]], Any]) -> Callable[..., Any]:
    """transformers reads off a method's signature what to pass it."""
    names = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return serve(dict(zip(names, args, strict=False), **kwargs))

    return call


def _sample(
    shell: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Stands for transformers' loop, where only the tokens are wanted."""
    config, cache, forward = generation_config, cache_in(model_kwargs), shell.engines
    wants_more = config.return_dict_in_generate or transformers_private.is_users(cache)
    if wants_more or synced_gpus or config.prefill_chunk_size or not stopping_criteria.max_length:
        given = input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
        return getattr(GenerationMixin, SAMPLE)(shell, *given, **model_kwargs)
    forward.layout.check(len(input_ids), stopping_criteria.max_length)
    has_end = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    padding = transformers_private.padding_of(config) if has_end else None
    samples, engines = bool(config.do_sample), forward.modules
    if input_ids.device != forward.device:  # A seed then stands for the host's random numbers.
        engines = {}
    choose = choice.on_engine(engines, logits_processor, samples)
    text = loop.Text(input_ids, stopping_criteria, padding, reads_length_only=choose is not None)

    first = shell.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **model_kwargs)
    decoding, logits = forward.decode(first, longest=text.max_length)
    choose = choose or choice.in_pytorch(logits_processor, samples)
    loop.extend(text, logits[:, -1:], decoding, choose, streamer)
    return text.sequences.to(input_ids.device)
