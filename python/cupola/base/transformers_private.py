"""Every private name of transformers' that Cupola uses. Each is in both 5.17 and 5.27."""

import operator
from collections.abc import Callable
from typing import Any

# The methods of `GenerationMixin` that make up its loop for greedy choice and sampling.
SAMPLE = "_sample"
BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")

# Of the copy of a `GenerationConfig` that the loop is given.
padding_of: Callable[[Any], Any] = operator.attrgetter("_pad_token_tensor")


def is_users(cache: object) -> bool:
    """Whether it was passed to `generate`, and not made there."""
    return getattr(cache, "_is_user_defined", False)


def can_choose_experts(model: Any) -> bool:
    """Whether it has experts that `set_experts_implementation` applies to."""
    return bool(model._can_set_experts_implementation())


def use_plain_attention(config: Any) -> None:
    config._attn_implementation = "eager"
