"""The table of cases."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

CASES = {}


@dataclass(frozen=True)
class Case:
    """`make` gives a new `(module, args, kwargs)` on the CPU, the same each time.

    Attributes:
        exact: Results allow no tolerance.
        falls_back: Part of it runs in PyTorch. Any other must run wholly in the engine.
        dynamic: The `dynamic_shapes` to compile with, and `other_args` more calls to make.
    """

    build: Callable
    exact: bool = False
    falls_back: bool = False
    dynamic: tuple | None = None
    other_args: Callable = list

    def make(self):
        torch.manual_seed(0)
        return self.build()


def case(build=None, **traits):
    """Registers a case under its file's and its function's names."""

    def register(build):
        CASES[f"{build.__module__.rpartition('.')[2]}-{build.__name__}"] = Case(build, **traits)
        return build

    return register(build) if build else register


def call(module, /, *args, **kwargs):
    return module.eval(), args, kwargs
