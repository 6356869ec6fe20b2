"""From a transformers model to the engines that its `generate()` needs."""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from torch.export import Dim

from cupola.base.torch_private import pytree
from cupola.build.join import Joint
from cupola.build.probing import probe, step_arguments
from cupola.capture.declared import Declared
from cupola.capture.decoders import Cross, Encode, Step
from cupola.capture.inputs import Arguments
from cupola.errors import InputError
from cupola.generation import choice, saved
from cupola.generation.decoding import Layout
from cupola.generation.generator import CompiledGenerator
from cupola.module import CompiledModule
from cupola.options import Generation

Compile = Callable[..., CompiledModule]

_LONGEST = 2048  # For a model that states no limit.
# What the engines are tuned for, with one sequence.
_USUAL_PROMPT, _USUAL_CAPACITY = 256, 512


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
    source, layout, logits = probe(model, limits.max_batch, max_length)

    dims = _Dims(layout, is_text=model.main_input_name == "input_ids")
    step, modules = Step(model), {}
    if source:
        inputs, hidden = source.pop("inputs"), source["hidden"]
        modules["encode"] = compile(Encode(model), inputs, None, dims.of_source(inputs))
        modules["cross"] = compile(Cross(model), [hidden], None, dims.of_source([hidden]))

    def case(usual: int, least: int, most: int) -> tuple[dict[str, Any], dict[str, Any]]:
        capacity = min(_USUAL_CAPACITY, max_length)
        given = step_arguments(layout, min(usual, most), capacity, model.device) | source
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
    most: int | None = next((each for each in stated if each and each > 0), None)
    if limits.max_length and most and limits.max_length > most:
        raise InputError(
            f"max_length is {limits.max_length}, but the model has only {most} positions"
        )
    return limits.max_length or most or _LONGEST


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
