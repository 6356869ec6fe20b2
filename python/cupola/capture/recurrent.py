"""Traces a recurrent layer as one op."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from cupola.base.torch_private import (
    FakeTensor,
    depends_on_data,
    get_proxy_mode,
    pytree,
    recurrent_layers_run_by,
)

RECURRENT_LAYERS = {
    getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}


def recurrent_layers_traced_whole() -> AbstractContextManager[None]:
    """While it lasts, tracing finds a recurrent layer's result types without running its steps.

    PyTorch's way is slow, fixes the number of steps, and in 2.11 gives an LSTM's last states an
    axis that eager's do not have.
    """
    return recurrent_layers_run_by(_run_layers)


def _run_layers(
    unroll: Callable[..., Any], x: torch.Tensor, states: Any, *settings: Any
) -> tuple[torch.Tensor, Any]:
    if get_proxy_mode() or not isinstance(x, FakeTensor):  # Then the values count.
        y, last = unroll(x, states, *settings)
        return y, pytree.tree_map(torch.Tensor.reshape_as, last, list(states))
    *_, bidirectional, batch_first, _ = settings
    x = x.transpose(0, 1) if batch_first else x
    if not depends_on_data(x.shape[0]) and x.shape[0] == 0:
        raise RuntimeError("a recurrent layer needs at least one step")  # As in eager.
    y = x.new_empty(*x.shape[:-1], pytree.tree_leaves(states)[0].shape[-1] * (1 + bidirectional))
    return y.transpose(0, 1) if batch_first else y, pytree.tree_map(torch.empty_like, list(states))
