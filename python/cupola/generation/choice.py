"""The choice of the next tokens from logits `[batch, 1, vocabulary]`.

transformers' processors take dozens of kernels, and PyTorch is slow to sort one long row. So on a
GPU the usual ones are two engines, whose settings are inputs.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor, nn

from cupola.module import CompiledModule

# From the sequences so far and the logits to a column of tokens, and the same with -1 where the
# logits allow no draw.
Choose: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# These processors only rule out some tokens, which change at these lengths of the sequences.
_BANS: dict[type, Callable[[Any], Iterable[int]]] = {
    transformers.MinLengthLogitsProcessor: lambda x: [x.min_length],
    transformers.MinNewTokensLengthLogitsProcessor: lambda x: [
        x.prompt_length_to_skip + x.min_new_tokens
    ],
    transformers.SuppressTokensLogitsProcessor: lambda _: [],
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda x: [x.begin_index, x.begin_index + 1],
}


class Greedy(nn.Module):
    def forward(self, logits: Tensor, banned: Tensor) -> Tensor:
        return logits.masked_fill(banned, -math.inf).argmax(-1)


class Sample(nn.Module):
    """Draws as `multinomial` does: the token whose weight is greatest over its exponential `noise`.

    The kept tokens are the last in ascending order. As in transformers, those are all that equal
    the one of rank `first`, and of equal ones that top-p divides, those with the higher numbers.
    """

    def forward(
        self,
        logits: Tensor,
        banned: Tensor,
        noise: Tensor,
        temperature: Tensor,
        first: Tensor,
        dropped_share: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ranked, order = logits.masked_fill(banned, -math.inf).sort(dim=-1, stable=True)
        scores = ranked.float() / temperature
        best, least = scores[..., -1:], scores.index_select(-1, first)
        weights = torch.where(scores >= least, (scores - best).exp(), 0)
        sums = weights.cumsum(-1)
        is_last = torch.arange(logits.shape[-1], device=logits.device) == logits.shape[-1] - 1
        is_kept = (sums > dropped_share * sums[..., -1:]) | is_last
        odds = torch.where(is_kept, weights / noise.gather(-1, order), -1)
        tokens = order.gather(-1, odds.argmax(-1, keepdim=True))[..., 0]
        return tokens, torch.where(best[..., 0].isfinite(), tokens, -1)


def examples(logits: Tensor) -> dict[str, tuple[nn.Module, list[Tensor]]]:
    """Each engine's name, module and arguments. Those with three axes have the batch first."""
    banned = torch.zeros(logits.shape[-1], dtype=torch.bool, device=logits.device)
    noise = torch.ones_like(logits, dtype=torch.float32)
    return {
        "greedy": (Greedy(), [logits, banned]),
        "sample": (Sample(), [logits, banned, noise, *_settings(1, 0, 0, logits.device)]),
    }


def in_pytorch(processors: Any, samples: bool) -> Choose:
    def choose(sequences: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = processors(sequences, logits[:, 0].to(sequences.device, torch.float32, copy=True))
        tokens = scores.softmax(-1).multinomial(1) if samples else scores.argmax(-1, keepdim=True)
        return tokens, tokens

    return choose


def on_engine(
    modules: Mapping[str, CompiledModule], processors: Any, samples: bool
) -> Choose | None:
    """None unless an engine does all that `processors` do. It reads only the sequences' length."""
    engine, rest = modules.get("sample" if samples else "greedy"), list(processors)

    def take(kind: type) -> Any:
        is_plain = rest and type(rest[0]) is kind and getattr(rest[0], "min_tokens_to_keep", 1) == 1
        removes = is_plain and getattr(rest[0], "filter_value", -math.inf) == -math.inf
        return rest.pop(0) if samples and removes else None

    bans = []
    while rest and type(rest[0]) in _BANS:
        bans.append(rest.pop(0))
    heat = take(transformers.TemperatureLogitsWarper)
    top_k = take(transformers.TopKLogitsWarper)
    top_p = take(transformers.TopPLogitsWarper)
    if engine is None or rest:
        return None
    changes = {length for ban in bans for length in _BANS[type(ban)](ban)}
    banned: Tensor | None = None
    settings: list[Tensor] = []

    def choose(sequences: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal banned, settings
        vocabulary = logits.shape[-1]
        if banned is None or sequences.shape[1] in changes:
            scores = logits.new_zeros(1, vocabulary)
            for ban in bans:
                scores = ban(sequences, scores)
            banned = scores[0].isinf()
        if not samples:
            tokens = engine(logits, banned)
            return tokens, tokens
        settings = settings or _settings(
            heat.temperature if heat else 1,
            max(vocabulary - top_k.top_k, 0) if top_k else 0,
            1 - top_p.top_p if top_p else 0,
            logits.device,
        )
        noise = logits.new_empty(logits.shape, dtype=torch.float32).exponential_()
        tokens, checked = engine(logits, banned, noise, *settings)
        return tokens, checked

    return choose


def _settings(
    temperature: float, first: int, dropped_share: float, device: torch.device
) -> list[Tensor]:
    given = (temperature, torch.float32), (first, torch.int64), (dropped_share, torch.float32)
    return [torch.full([1], value, dtype=dtype, device=device) for value, dtype in given]
