"""Runs a transformers model for a few tokens, to learn its cache and check that a `Step` serves."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cupola.base import memory
from cupola.capture.decoders import Cross, Encode, Step
from cupola.capture.isolation import trial_run
from cupola.capture.refusals import brief
from cupola.errors import UnsupportedError
from cupola.generation import caches
from cupola.generation.decoding import Layout

_USUAL_SOURCE = 64  # The tokens that an encoder is tuned for.
_PROBED_CAPACITY = 8192
_GLARING = 1e4  # A value that shows among thousands of zeros, and that float16 holds.


def probe(model: Any, max_batch: int, max_length: int) -> tuple[dict[str, Any], Layout, Tensor]:
    """Examples for any encoder, what a step takes, and the logits of one token."""
    try:
        with trial_run(model, model.device):
            source = _source_for(model, max_length)
            return source, *_try_steps(model, max_batch, max_length, source)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _refusal(model, f"a trial step fails ({brief(error)})") from error


def step_arguments(
    layout: Layout, count: int, capacity: int, device: torch.device
) -> dict[str, Any]:
    return {
        "input_ids": _some_tokens(count, device),
        "attention_mask": torch.ones(1, capacity, dtype=torch.bool, device=device),
        "position_ids": torch.arange(count, device=device)[None],
        "length": torch.zeros((), dtype=torch.int64, device=device),
        "cache": layout.empty_cache(1, capacity, device),
    }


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


def _try_steps(
    model: Any, max_batch: int, max_length: int, source: dict[str, Any]
) -> tuple[Layout, Tensor]:
    """Runs the model on its own kind of cache, and checks that `Step` does as it does."""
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
    given = (
        step_arguments(layout, 4, max(min(max_length, _PROBED_CAPACITY), 4), model.device) | source
    )
    for piece, positions in zip(
        torch.split(tokens, 3, 1), torch.split(given["position_ids"], 3, 1), strict=True
    ):
        logits = step(**given | {"input_ids": piece, "position_ids": positions})
    if not _are_alike(logits, expected, model):
        cause = (
            "call model.eval() first" if model.training else "a cache of fixed size changes them"
        )
        raise _refusal(model, f"two runs give different logits: {cause}")
    windows = [getattr(layer, "sliding_window", max_length) for layer in own.layers]
    for window in sorted({each for each in windows if each < max_length}):
        layers = [index for index, each in enumerate(windows) if each == window]
        if not _masks_window(model, layout, source, window, layers):
            cause = (
                f"only its own cache keeps to its sliding window of {window} tokens, and its masks "
                f"do not. Pass max_length={window}, or take the window out of its config"
            )
            raise _refusal(model, cause)
    return layout, logits


def _masks_window(
    model: Any, layout: Layout, source: dict[str, Any], window: int, layers: list[int]
) -> bool:
    """Whether some layers ignore a token once it has left their window. A `Step` keeps it."""

    def logits(first_value: float) -> Tensor:
        given = step_arguments(layout, 1, window + 1, model.device) | source
        given["length"] += window
        given["position_ids"] += window
        for index, values in enumerate(given["cache"][1::2]):
            values[:, :, 0] = first_value if index in layers else 0
        found: Tensor = Step(model)(**given)
        return found

    return _are_alike(logits(_GLARING), logits(0), model)


def _are_alike(logits: Tensor, expected: Tensor, model: Any) -> bool:
    """A misused cache gives unrelated logits, so this leaves rounding much room."""
    tolerance = 0.02 if model.dtype.itemsize > 2 else 0.2
    return bool((logits.float() - expected).norm() <= tolerance * expected.float().norm())


def _some_tokens(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)[None] % 7 + 3


def _refusal(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"this {type(model).__name__} cannot be compiled for generation, as {cause}. "
        "torch.compile(backend='cupola') may still take its forward"
    )
