"""The sizes, dtypes and options that a seed draws for a family of ops."""

import math
import random
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.layers.layer import Layer

T = TypeVar("T")


class Draw:
    """Keeps what it drew, as `words` that describe the layer."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self.words: list[str] = []
        self.dtype = self._random.choice([torch.half, torch.half, torch.bfloat16, torch.float])
        self.elements = self._random.choice([2**18, 2**21, 2**23, 2**25])

    def one(self, *choices: T) -> T:
        choice = self._random.choice(choices)
        self.words.append(getattr(choice, "__name__", str(choice)))
        return choice

    def named(self, choices: dict[str, T]) -> T:
        return choices[self.one(*choices)]

    def noise(self, *shape: int) -> Tensor:
        """A size of -1 is what makes up about `elements`."""
        rest = max(self.elements // -math.prod(shape), 1) if -1 in shape else 0
        return torch.randn([rest if size < 0 else size for size in shape], dtype=self.dtype)

    def width(self) -> int:
        return self._random.choice([10, 48, 64, 197, 384, 768, 1000, 4096, 11008, 32000, 50257])

    def features(self) -> int:
        return self._random.choice([32, 64, 100, 256, 384, 768, 1024, 3072])

    def rows(self) -> Tensor:
        return self.noise(-1, self.width())

    def grid(self, rank: int = 2) -> Tensor:
        """A batch of signals, images or volumes, with the channels first."""
        sides = {1: (300, 1500, 16000), 2: (7, 14, 28, 56, 75, 128, 224), 3: (8, 16, 24, 40)}
        channels = self._random.choice([16, 24, 32, 64, 96, 116, 256])
        return self.noise(-1, channels, *[self._random.choice(sides[rank])] * rank)

    def any_grid(self) -> Tensor:
        return self.grid(self._random.choice([1, 2, 2, 3]))


FAMILIES: dict[str, Callable[[Draw], Layer]] = {}


def family(function: Callable[[Draw], Layer]) -> Callable[[Draw], Layer]:
    FAMILIES[function.__name__] = function
    return function
