"""Keeps tracing and trial runs from leaving a mark on the user's model or on PyTorch."""

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import _meta_registrations, nn


@contextmanager
def trial_run(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs without gradients, then restores the random state and the modules' attributes."""
    tables: list[Any] = [each for x in model.modules() for each in (vars(x), x._buffers)]
    attributes = [(table, dict(table)) for table in tables]
    try:
        with torch.no_grad(), same_random_state(device):
            yield
    finally:
        for current, saved in attributes:
            current.clear()
            current.update(saved)


def same_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])  # type: ignore[no-any-return]


@contextmanager
def export_settings() -> Iterator[None]:
    """The settings that export needs, in place of the user's for a while."""
    # The fast path of nn.MultiheadAttention and its kin is one opaque op, or nested tensors.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # PyTorch's test helpers forbid the setting of switches, even for a while.
        unfrozen = vars(torch.backends.m)["__allow_nonbracketed_mutation"]  # type: ignore[attr-defined]
        with unfrozen(), _legacy_tf32_switch(), _unguarded_pooling():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _unguarded_pooling() -> Iterator[None]:
    """PyTorch 2.11 works out a pool's size by a floor division that branches on the remainder.

    Export would then hold every call to the parity of the example's height and width.
    """
    shape_rules = vars(_meta_registrations)
    original = {name: shape_rules[name] for name in {"div_rtn"} & shape_rules.keys()}
    shape_rules.update(dict.fromkeys(original, operator.floordiv))
    try:
        yield
    finally:
        shape_rules.update(original)


@contextmanager
def _legacy_tf32_switch() -> Iterator[None]:
    """Export saves and restores `cudnn.allow_tf32`, which goes badly with `fp32_precision`.

    Reading it raises where the two disagree, and writing it pins settings that were inherited.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    saved = []
    for parent in (backends, cudnn):  # A setting shows its own value once its parents have none.
        saved.append((parent, parent.fp32_precision))
        parent.fp32_precision = "none"
    saved += [(child, child.fp32_precision) for child in (cudnn.conv, cudnn.rnn)]
    for agreed in ("tf32", "none"):
        try:
            _ = cudnn.allow_tf32
        except RuntimeError:
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = agreed
    try:
        yield
    finally:
        for owner, precision in reversed(saved):
            if owner.fp32_precision != precision:
                owner.fp32_precision = precision
