"""Which of PyTorch's decompositions rewrite the ops that have no lowering."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._ops import OpOverload

from cupola.lower.registry import aten, lowered_ops

# Beyond export's default ones.
_ALSO_DECOMPOSED = [
    *(aten.addcdiv, aten.addcmul, aten.addr, aten.aminmax, aten.angle, aten.dist, aten.fmax),
    *(aten.fmin, aten.frac, aten.hypot, aten.isneginf, aten.isposinf, aten.linalg_cross),
    *(aten.logaddexp, aten.logaddexp2, aten.narrow_copy, aten.norm, aten.renorm, aten.round),
    *(aten.std_mean, aten.take, aten.trace, aten.vdot, aten.xlogy, aten._euclidean_dist),
    *(aten.as_strided_scatter, aten.native_batch_norm, aten._batch_norm_with_update_functional),
    *(aten._batch_norm_no_update, aten.cudnn_batch_norm),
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
