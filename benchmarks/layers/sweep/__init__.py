"""Every family of lowered ops, at sizes, dtypes and options that a seed draws."""

from benchmarks.layers.sweep import grids, indices, products, rows
from benchmarks.layers.sweep.draw import FAMILIES, Draw

__all__ = ["FAMILIES", "Draw", "grids", "indices", "products", "rows"]
