"""Greedy choice and sampling, in an order that never lets the device run dry."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from cupola.generation.choice import Choose
from cupola.generation.decoding import Decoding

# These take sequences on any device.
_PORTABLE_CRITERIA = (
    transformers.EosTokenCriteria,
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.StopStringCriteria,
)


class Text:
    """The sequences of a request. One that `criteria` have stopped gets `padding`.

    They move to the host if the criteria can, and the choice of tokens `reads_length_only`. Keeping
    them then costs the device nothing.
    """

    def __init__(
        self, sequences: Tensor, criteria: Any, padding: Tensor | None, reads_length_only: bool
    ) -> None:
        self.is_on_host = reads_length_only and all(type(x) in _PORTABLE_CRITERIA for x in criteria)
        device = torch.device("cpu") if self.is_on_host else sequences.device
        self.sequences, self.max_length = sequences.to(device), criteria.max_length
        self._is_going = torch.ones(len(sequences), 1, dtype=torch.bool, device=device)
        self._criteria, self._padding = criteria, None if padding is None else padding.to(device)

    def add(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Two columns: the tokens as they were added, and which sequences go on."""
        if self._padding is not None:
            tokens = tokens.where(self._is_going, self._padding)
        self.sequences = torch.cat([self.sequences, tokens], 1)
        self._is_going &= ~self._criteria(self.sequences, None).reshape(-1, 1)
        return tokens, self._is_going


def extend(text: Text, logits: Tensor, decoding: Decoding, choose: Choose, streamer: Any) -> None:
    """Adds tokens until every sequence has stopped. `logits` are those for the first.

    The next step is queued before the host asks whether it is needed. A step draws no random
    numbers, so one too many changes nothing.
    """
    send = _sender(logits.device)
    while True:
        is_last = text.sequences.shape[1] + 1 >= text.max_length
        tokens, checked = choose(text.sequences, logits)
        if not text.is_on_host:
            tokens, goes_on = text.add(tokens)
            checked = torch.stack([checked, tokens, goes_on])
        fetch = send(checked)
        if not is_last:
            logits = decoding.advance(tokens)

        checked = fetch()
        if not text.is_on_host:
            checked, tokens, goes_on = checked.unbind()
        if checked.min() < 0:
            raise RuntimeError("cannot sample from logits that have a NaN or no finite maximum")
        if text.is_on_host:
            tokens, goes_on = text.add(checked)
        if streamer is not None:
            streamer.put(tokens[:, 0])
        if not goes_on.any():
            break
    if streamer is not None:
        streamer.end()


def _sender(device: torch.device) -> Callable[[Tensor], Callable[[], Tensor]]:
    """Starts a copy to the host, and gives a function that waits for it.

    The copy has a stream of its own, so that the next step does not wait for it too.
    """
    if device.type != "cuda":
        return lambda tensor: lambda: tensor
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def send(tensor: Tensor) -> Callable[[], Tensor]:
        side.wait_stream(main)
        with torch.cuda.stream(side):
            copy = tensor.to("cpu", non_blocking=True)
        arrived = side.record_event()

        def fetch() -> Tensor:
            arrived.synchronize()
            return copy

        return fetch

    return send
