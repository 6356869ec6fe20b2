"""Which of PyTorch's decompositions rewrite the ops that have no lowering."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._ops import OpOverload

from cupola.lower.registry import aten, lowered_ops

# Beyond export's default ones.
_ALSO_DECOMPOSED = [aten.upsample_bilinear2d, aten.upsample_trilinear3d]


def decomposition_table() -> dict[OpOverload, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`."""
    table: Any = torch.export.default_decompositions()
    table.update(get_decompositions(_ALSO_DECOMPOSED))
    for op in lowered_ops():
        if op in table:
            del table[op]
    return table  # type: ignore[no-any-return]
