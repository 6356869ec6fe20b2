"""Runs a traced op again at other sizes, for its results' shapes alone."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from cupola.base import formula
from cupola.base.torch_private import depends_on_data, pytree
from cupola.capture.questions import OpCall, TensorType
from cupola.capture.recurrent import RECURRENT_LAYERS

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COUNT = 2  # Stands in for a size that depends on data.


def replay(
    call: OpCall, sizes: Mapping[str, int], fakes: AbstractContextManager[Any]
) -> bool | Exception:
    """Whether it gives the traced shapes, or else what it raises.

    Meta tensors are several times faster than those of the mode `fakes`, but serve fewer ops.
    """
    sizes = defaultdict(lambda: _COUNT, sizes)
    leaves = pytree.tree_leaves(call.arguments)
    tensors = [each for each in leaves if isinstance(each, TensorType)]
    names_device = any(isinstance(each, torch.device) for each in leaves)
    try:
        if any(_number(size, sizes) < 0 for each in tensors for size in each.shape):
            return True  # No call gets this far.
        if call.op in RECURRENT_LAYERS and all(_number(n, sizes) for n in tensors[0].shape):
            return True  # Its formulas always hold, and running it would take every step.
        if tensors and not names_device and call.op.namespace in ("aten", "prims"):
            with suppress(Exception):
                if _gives_traced_shapes(call, sizes, "meta"):
                    return True
        with fakes:
            return _gives_traced_shapes(call, sizes, None)
    except Exception as error:
        return error


def _number(value: Any, sizes: Mapping[str, int]) -> Any:
    if not isinstance(value, _SYMBOLIC):
        return value
    return formula.evaluate(formula.from_size(value), sizes)


def _gives_traced_shapes(call: OpCall, sizes: Mapping[str, int], device: str | None) -> bool:
    def operand(value: Any) -> Any:
        if not isinstance(value, TensorType):
            return _number(value, sizes)
        assert value.strides is not None
        shape, strides = (
            [_number(x, sizes) for x in each] for each in (value.shape, value.strides)
        )
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=device or value.device)

    def matches(found: Any, traced: Any) -> bool:
        if not isinstance(traced, TensorType):
            return isinstance(traced, _SYMBOLIC) or bool(found == traced)
        pairs = zip(found.shape, traced.shape, strict=False)
        same = (new == _number(old, sizes) or depends_on_data(old) for new, old in pairs)
        return found.dim() == len(traced.shape) and all(same)

    args, kwargs = pytree.tree_map(operand, call.arguments)
    found, traced = pytree.tree_leaves(call.op(*args, **kwargs)), call.results
    return traced is not None and len(found) == len(traced) and all(map(matches, found, traced))
