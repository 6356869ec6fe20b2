"""Compares a compiled module with eager PyTorch on the examples, for error and for time."""

import functools
import math
from collections.abc import Collection

import torch
from torch import nn
from torch.utils import _pytree as pytree

from cupola.errors import InputError
from cupola.inputs import Arguments
from cupola.report import Comparison
from cupola.state import trial_run
from cupola.timing import measure_together

# Far above what rounding does to a deep network, and far below what a wrong kernel does.
_TOLERANCES = {torch.bfloat16: 0.2, torch.float16: 0.05, torch.float32: 1e-3}


def compare(compiled: nn.Module, eager: nn.Module, arguments: Arguments) -> Comparison:
    args, kwargs = arguments.args, arguments.kwargs
    calls = [functools.partial(each, **kwargs) if kwargs else each for each in (compiled, eager)]
    with trial_run(eager, arguments.device):
        try:
            expected = eager(*args, **kwargs)
        except (IndexError, ValueError) as error:
            raise InputError(f"the model itself fails on these inputs: {error}") from error
        pairs = zip(*map(pytree.tree_leaves, (compiled(*args, **kwargs), expected)), strict=True)
        worst = max((_error(a, b) for a, b in pairs if isinstance(b, torch.Tensor)), default=0.0)
        del pairs, expected
        ours, theirs = measure_together(calls, [args], arguments.device, seconds=0.025, rounds=3)
    return Comparison(ours.time_us, theirs.time_us, worst)


def tolerance(dtypes: Collection[torch.dtype]) -> float:
    """The error beyond which to warn, where the two sides compute in these dtypes."""
    return max(_TOLERANCES.get(dtype, 0) for dtype in (torch.float32, *dtypes))


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if not expected.is_floating_point():
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    wide = torch.promote_types(expected.dtype, torch.float32)
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    distance = _norm((actual.to(wide) - expected).masked_fill_(agree, 0))
    if not math.isfinite(distance):
        return math.inf
    return distance / (_norm(expected.nan_to_num(0, 0, 0)) or 1)


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))
