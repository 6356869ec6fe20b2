"""Which of PyTorch's decompositions rewrite the ops that have no lowering."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decompositions, get_decompositions
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves, tree_map

from cupola.lower.registry import aten, lowered_ops

# Beyond export's default ones.
_ALSO_DECOMPOSED = [
    *(aten.addcdiv, aten.addcmul, aten.addr, aten.aminmax, aten.dist, aten.frac, aten.isneginf),
    *(aten.isposinf, aten.linalg_cross, aten.logaddexp, aten.logaddexp2, aten.narrow_copy),
    *(aten.norm, aten.renorm, aten.trace, aten.vdot, aten.xlogy, aten._euclidean_dist),
    *(aten.native_batch_norm, aten._batch_norm_no_update, aten.cudnn_batch_norm),
    *(aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.nll_loss2d_forward),
]


def decomposition_table() -> dict[OpOverload, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`."""
    table: Any = torch.export.default_decompositions()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    for op in lowered_ops():
        if op in table:
            del table[op]
    return table  # type: ignore[no-any-return]


@contextmanager
def recurrent_layers_traced_whole() -> Iterator[None]:
    """While it lasts, tracing finds a recurrent layer's result types without running its steps.

    PyTorch's way is slow, fixes the number of steps, and in 2.11 gives an LSTM's last states an
    axis that eager's do not have.
    """
    owner: Any = decompositions
    unroll = owner._rnn_helper

    def run_layers(x: torch.Tensor, states: Any, *settings: Any) -> tuple[torch.Tensor, Any]:
        if get_proxy_mode() or not isinstance(x, FakeTensor):  # Then the values count.
            y, last = unroll(x, states, *settings)
            return y, tree_map(torch.Tensor.reshape_as, last, list(states))
        *_, bidirectional, batch_first, _ = settings
        x = x.transpose(0, 1) if batch_first else x
        y = x.new_empty(*x.shape[:-1], tree_leaves(states)[0].shape[-1] * (1 + bidirectional))
        return y.transpose(0, 1) if batch_first else y, tree_map(torch.empty_like, list(states))

    owner._rnn_helper = run_layers
    try:
        yield
    finally:
        owner._rnn_helper = unroll
