"""From a transformers model to the engines that its `generate()` needs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from cupola.base import memory
from cupola.base.torch_private import pytree
from cupola.build.join import Joint
from cupola.capture.declared import Declared
from cupola.capture.decoders import Cross, Encode, Step
from cupola.capture.inputs import Arguments
from cupola.capture.isolation import trial_run
from cupola.capture.refusals import brief
from cupola.errors import InputError, UnsupportedError
from cupola.generation import caches, choice, saved
from cupola.generation.decoding import Layout
from cupola.generation.generator import CompiledGenerator
from cupola.module import CompiledModule
from cupola.options import Generation

Compile = Callable[..., CompiledModule]

_LONGEST = 2048  # For a model that states no limit.
_PROBED_CAPACITY = 8192
# What the engines are tuned for, with one sequence.
_USUAL_PROMPT, _USUAL_CAPACITY, _USUAL_SOURCE = 256, 512, 64


def build(
    model: Any,
    limits: Generation,
    compile: Compile,
    compile_plainly: Compile,
    *,
    is_quantized: bool,
) -> CompiledGenerator:
    """`compile` takes a module, its arguments, its keywords and `dynamic_shapes`.

    So does `compile_plainly`, which has none of the options that say how to compute the model.
    """
    if not (isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
        raise InputError(
            "a Generation is for a transformers model that has generate(), not a "
            f"{type(model).__name__}: load one with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    max_length = _max_length(model, limits)
    try:
        with trial_run(model, model.device):
            source = _source_for(model, max_length)
            layout, logits = _probe(model, limits.max_batch, max_length, source)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(model, f"a trial step fails ({brief(error)})") from error

    dims = _Dims(layout, is_text=model.main_input_name == "input_ids")
    step, modules = Step(model), {}
    if source:
        inputs, hidden = source.pop("inputs"), source["hidden"]
        modules["encode"] = compile(Encode(model), inputs, None, dims.of_source(inputs))
        modules["cross"] = compile(Cross(model), [hidden], None, dims.of_source([hidden]))

    def case(usual: int, least: int, most: int) -> tuple[dict[str, Any], dict[str, Any]]:
        capacity = min(_USUAL_CAPACITY, max_length)
        given = _arguments(layout, min(usual, most), capacity, model.device) | source
        return given, dims.of_step(given, least, most)

    # A step with one token, and one with a prompt, are different problems for the tuner.
    of_prompt = functools.cache(lambda: compile(step, (), *case(_USUAL_PROMPT, 2, max_length)))
    if is_quantized:  # The error on prompts decides what becomes of the weights that both share.
        of_prompt()
    # One token needs no sort by expert, but only grouped products are quantised.
    of_token = step if is_quantized else Step(model, experts="batched_mm")
    joint = Joint(compile(of_token, (), *case(1, 1, 1)))
    joint.add(of_prompt())
    of_prompt.cache_clear()
    given, shapes = case(1, 1, max_length)
    modules = {"step": joint.module(Declared.of(step, Arguments((), given, []), shapes)), **modules}
    if _gains_by_choosing(modules["step"]):
        for name, (module, inputs) in choice.examples(logits).items():
            modules[name] = compile_plainly(module, inputs, None, dims.of_choice(inputs))
    return CompiledGenerator(
        saved.Description.of(model), saved.forward_for(type(model), modules, layout)
    )


def _gains_by_choosing(step: CompiledModule) -> bool:
    """On the CPU, the choice of a token is little beside a step."""
    return step.report.target.architecture != "cpu"


def _max_length(model: Any, limits: Generation) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, x, None) for x in ("max_position_embeddings", "max_target_positions"))
    most: int | None = next(filter(None, stated), None)
    if limits.max_length and most and limits.max_length > most:
        raise InputError(
            f"max_length is {limits.max_length}, but the model has only {most} positions"
        )
    return limits.max_length or most or _LONGEST


def _source_for(model: Any, max_length: int) -> dict[str, Any]:
    """Examples of the encoder's `inputs`, and of what a step takes from it."""
    if not model.config.is_encoder_decoder:
        return {}
    mask = None
    if model.main_input_name == "input_ids":
        tokens = _some_tokens(min(_USUAL_SOURCE, max_length), model.device)
        inputs = [tokens, mask := torch.ones_like(tokens, dtype=torch.bool)]
    else:  # A window of audio features, which the convolutions shorten to the encoder's positions.
        layers = [x for x in model.get_encoder().modules() if isinstance(x, nn.Conv1d)]
        frames = model.config.max_source_positions * math.prod(x.stride[0] for x in layers)
        shape = 1, layers[0].in_channels, frames
        inputs = [torch.randn(shape, dtype=model.dtype, device=model.device)]
    hidden = Encode(model)(*inputs).contiguous()
    cross = [x.contiguous() for x in Cross(model)(hidden)]
    return {"inputs": inputs, "hidden": hidden, "hidden_mask": mask, "cross": cross}


def _probe(
    model: Any, max_batch: int, max_length: int, source: dict[str, Any]
) -> tuple[Layout, Tensor]:
    """Runs the model on its own kind of cache, and checks that `Step` does as it does.

    The tensor is the logits of one token.
    """
    step, tokens = Step(model), _some_tokens(4, model.device)
    source = {name: value for name, value in source.items() if name != "inputs"}
    own: Any = transformers.DynamicCache(config=model.config)
    if any(type(layer) not in caches.PLAIN_LAYERS for layer in own.layers):
        raise _refusal(model, "it keeps other state than keys and values")
    cache = caches.empty(bool(source))
    for piece in torch.split(tokens, 3, 1):
        expected = step.decode(
            cache, source.get("hidden"), source.get("hidden_mask"), input_ids=piece
        )
    found = caches.tensors_of(caches.own_part(cache))
    if not found or any(x is None or x.dim() != 4 or x.shape[2] != 4 for x in found):
        raise _refusal(model, "it does not cache a key and a value for each token")
    types = [(x.shape[1], x.shape[3], memory.dtype_name(x.dtype)) for x in found]
    layout = Layout(max_batch, max_length, types, keeps_last_only=step.takes("logits_to_keep"))

    # A model that takes the cache's size for a token's position shows that only in a large one.
    given = _arguments(layout, 4, max(min(max_length, _PROBED_CAPACITY), 4), model.device) | source
    for piece, positions in zip(
        torch.split(tokens, 3, 1), torch.split(given["position_ids"], 3, 1), strict=True
    ):
        logits = step(**given | {"input_ids": piece, "position_ids": positions})
    # A misused cache gives unrelated logits, so this leaves rounding much room.
    tolerance = 0.02 if model.dtype.itemsize > 2 else 0.2
    if not (logits.float() - expected).norm() <= tolerance * expected.float().norm():
        cause = (
            "call model.eval() first" if model.training else "a cache of fixed size changes them"
        )
        raise _refusal(model, f"two runs give different logits: {cause}")
    return layout, logits


def _some_tokens(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)[None] % 7 + 3


def _arguments(layout: Layout, count: int, capacity: int, device: torch.device) -> dict[str, Any]:
    return {
        "input_ids": _some_tokens(count, device),
        "attention_mask": torch.ones(1, capacity, dtype=torch.bool, device=device),
        "position_ids": torch.arange(count, device=device)[None],
        "length": torch.zeros((), dtype=torch.int64, device=device),
        "cache": layout.empty_cache(1, capacity, device),
    }


class _Dims:
    """The dynamic axes of each part's arguments. Audio comes in windows of one length."""

    def __init__(self, layout: Layout, is_text: bool) -> None:
        self._batch = _dim("batch", 1, layout.max_batch)
        self._capacity = _dim("capacity", layout.capacity_for(1), layout.max_length)
        self._source = _dim("source", 1, layout.max_length) if is_text else Dim.STATIC

    def of_source(self, inputs: list[Tensor]) -> list[Any]:
        return [{0: self._batch, 1: self._source} for _ in inputs]

    def of_choice(self, inputs: list[Tensor]) -> list[Any]:
        return [{0: self._batch} if x.dim() == 3 else None for x in inputs]

    def of_step(self, given: dict[str, Any], least: int, most: int) -> dict[str, Any]:
        """For a step of `least` to `most` tokens."""
        tokens = {1: _dim("tokens", least, most)}
        axes = {
            **dict.fromkeys(("input_ids", "position_ids"), tokens),
            **dict.fromkeys(("hidden", "hidden_mask"), {1: self._source}),  # noqa: RUF024
            "attention_mask": {1: self._capacity},
            "cache": {2: self._capacity},
            "cross": {2: self._source},
        }

        def of(name: str) -> Any:
            own = {0: self._batch, **axes[name]} if name in axes else None
            return pytree.tree_map_only(Tensor, lambda _: own, given[name])

        return {name: of(name) for name in given}


def _dim(name: str, least: int, most: int) -> Any:
    return Dim(name, min=least, max=most) if least < most else Dim.STATIC


def _refusal(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"this {type(model).__name__} cannot be compiled for generation, as {cause}. "
        "torch.compile(backend='cupola') may still take its forward"
    )
