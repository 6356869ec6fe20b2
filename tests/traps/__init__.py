"""Tiny models that inference compilers have been seen to get wrong, by kind."""

from traps import (  # noqa: F401 (each registers its cases)
    aliasing,
    attention,
    calling,
    dtypes,
    indexing,
    layouts,
    numerics,
    sizes,
    weights,
    windows,
)
from traps.registry import CASES

__all__ = ["CASES"]
