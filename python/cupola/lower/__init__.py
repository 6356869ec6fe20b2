"""Translates an exported program into the IR: one short function for each ATen op, by family."""

from cupola.lower import (  # noqa: F401 (each registers its lowerings)
    activations,
    attention,
    complex_numbers,
    convolution,
    creation,
    detection,
    distances,
    experts,
    fourier,
    indexing,
    matmul,
    maxima,
    norms,
    padding,
    pointwise,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    scaled,
    scans,
    scatter,
    selection,
    sorting,
    strided,
    triton,
    views,
    windows,
)
from cupola.lower.decompositions import decomposition_table
from cupola.lower.program import Lowered, Part, lower
from cupola.lower.registry import is_direct, lowered_ops

__all__ = [
    "Lowered",
    "Part",
    "decomposition_table",
    "is_direct",
    "lower",
    "lowered_ops",
]
