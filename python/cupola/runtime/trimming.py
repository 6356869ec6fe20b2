"""Cuts an engine's padded results down to the sizes that it counted."""

import math
from collections.abc import Sequence
from typing import Any

from cupola.runtime.interface import Interface, Run

Shapes = Sequence[Sequence[object]]  # With None for a size that depends on data.


def is_counted(shapes: Shapes, assertions: Sequence[str]) -> bool:
    """Whether an engine with outputs of these shapes gives one more, of int64.

    That holds each size that they lack, and then 1 or 0 for each of `assertions`. An output with
    such a size comes at its bound, with its real elements first in memory.
    """
    return bool(assertions) or any(None in shape for shape in shapes)


def has_counts(interface: Interface) -> bool:
    """The same, for an engine that is the whole model."""
    return is_counted(interface.output_shapes or (), interface.assertions)


def trimmed(run: Run, interface: Interface) -> Run:
    shapes, assertions = interface.output_shapes or (), interface.assertions
    return trimmed_to(run, shapes, assertions) if is_counted(shapes, assertions) else run


def trimmed_to(run: Run, shapes: Shapes, assertions: Sequence[str]) -> Run:
    """Each call then waits for the device. It serves PyTorch's tensors and other arrays alike."""

    def run_and_trim(*inputs: Any) -> tuple[Any, ...]:
        *outputs, last = run(*inputs)
        counts = iter([last.item()] if last.shape[0] == 1 else last.tolist())  # Quicker for one.
        real = [
            [
                next(counts) if size is None else bound
                for size, bound in zip(sizes, x.shape, strict=True)
            ]
            for sizes, x in zip(shapes, outputs, strict=True)
        ]
        for message, holds in zip(assertions, counts, strict=True):
            if not holds:
                raise RuntimeError(message)  # As eager does.
        return tuple(map(_start_of, outputs, real))

    return run_and_trim


def _start_of(x: Any, shape: Sequence[int]) -> Any:
    """A copy, so that a result keeps no more memory alive than it shows."""
    if (bounds := list(x.shape)) == shape:
        return x
    if bounds[1:] == shape[1:] and hasattr(x, "narrow_copy"):  # The GPU idles during each op.
        return x.narrow_copy(0, 0, shape[0])
    start = x.reshape(-1)[: math.prod(shape)].reshape(shape)
    return start.clone() if hasattr(start, "clone") else start.copy()
