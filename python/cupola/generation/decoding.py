"""The decoding of one batch of sequences, a step at a time, with a cache of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cupola.errors import InputError
from cupola.module import CompiledModule

LEAST_CAPACITY = 64
# A new capacity keeps the host from a GPU for about a step. From here on, that is rare enough.
_RESERVED_CAPACITY = 1024


@dataclass(frozen=True)
class Layout:
    """What a step takes. It is plain data, saved with the engines.

    Attributes:
        cache: The heads, depth and dtype of the first layer's keys, of its values, and so on.
        keeps_last_only: Whether a step gives the logits of its last token alone.
    """

    max_batch: int
    max_length: int
    cache: Sequence[tuple[int, int, str]]
    keeps_last_only: bool

    def check(self, batch: int, length: int, what: str = "tokens") -> None:
        if not 1 <= batch <= self.max_batch:
            raise InputError(
                f"the request has {batch} sequences, beams included, but the model was compiled "
                f"for 1 to max_batch={self.max_batch}"
            )
        if not 1 <= length <= self.max_length:
            raise InputError(
                f"the request comes to {length} {what}, but the model was compiled for 1 to "
                f"max_length={self.max_length}"
            )

    def capacity_for(self, length: int) -> int:
        """Few capacities occur, as each has a CUDA graph of its own."""
        return min(max(1 << (length - 1).bit_length(), LEAST_CAPACITY), self.max_length)

    def empty_cache(self, batch: int, capacity: int, device: torch.device) -> list[Tensor]:
        return [
            torch.zeros(batch, heads, capacity, depth, dtype=getattr(torch, dtype), device=device)
            for heads, depth, dtype in self.cache
        ]


class Decoding:
    """Attributes:
    length: How many tokens of each sequence the cache holds.
    cache: Each tensor has room for more than that.
    source: What a step takes from an encoder, by keyword.
    """

    def __init__(
        self,
        step: CompiledModule,
        layout: Layout,
        batch: int,
        device: torch.device,
        source: Mapping[str, object],
    ) -> None:
        layout.check(batch, 1)
        self.length = 0
        self.cache = layout.empty_cache(batch, 0, device)
        self.source = source
        self._step, self._layout, self._device = step, layout, device
        self._length = torch.zeros((), dtype=torch.int64, device=device)
        self._visible = torch.ones(batch, 0, dtype=torch.bool, device=device)
        self._position = torch.zeros(batch, 1, dtype=torch.int64, device=device)  # The last.

    def expect(self, longest: int) -> None:
        """Makes room ahead on a GPU, where a step's time follows the filled length."""
        if self._device.type == "cuda":
            self._reserve(min(longest, _RESERVED_CAPACITY))

    def resume(self, past: Sequence[Tensor], length: int) -> None:
        """Goes on from `length` tokens. A layer with a window may have only the last of them."""
        self._reserve(length)
        for own, given in zip(self.cache, past, strict=True):
            own[:, :, length - given.shape[2] : length] = given
        self._length.fill_(length)
        self.length = length

    def feed(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, kept: int
    ) -> Tensor:
        """The logits of at least the last `kept` tokens. `mask` covers the earlier ones too."""
        batch, count = tokens.shape
        if mask is not None and mask.shape != (batch, self.length + count):
            raise InputError(
                f"the attention mask has shape {list(mask.shape)}, but there are {batch} sequences "
                f"of {self.length + count} tokens"
            )
        self._layout.check(batch, count)
        self._reserve(self.length + count)
        self._visible[:, : self.length + count] = True if mask is None else mask
        if positions is None:
            positions = torch.arange(self.length, self.length + count, device=self._device)
        positions = positions.to(self._device, torch.int64).expand(batch, count)
        self._position.copy_(positions[:, -1:])
        singly = min(kept, count) - 1 if self._layout.keeps_last_only else 0
        lengths = [count - singly, *[1] * singly]
        pieces = zip(
            torch.split(tokens, lengths, 1), torch.split(positions, lengths, 1), strict=True
        )
        return torch.cat([self._run(*each) for each in pieces], 1)

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits after one more column of tokens."""
        self._reserve(self.length + 1)
        return self._run(tokens, self._position.add_(1))

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        tokens = tokens.to(self._device, torch.int64)
        logits: Tensor = self._step(
            tokens, self._visible, positions, self._length, self.cache, **self.source
        )
        self.length += tokens.shape[1]
        return logits

    def _reserve(self, length: int) -> None:
        """One tensor grows at a time, so that the cache is never held twice."""
        batch, capacity = self._visible.shape
        if length <= capacity:
            return
        self._layout.check(batch, length)
        more = self._layout.capacity_for(length) - capacity
        self._visible = torch.nn.functional.pad(self._visible, (0, more), value=True)
        for index, tensor in enumerate(self.cache):
            self.cache[index] = torch.nn.functional.pad(tensor, (0, 0, 0, more))
