"""How near kernels come to the most that their GPU can do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cupola.report.data import Kernel


@dataclass(frozen=True)
class Peaks:
    """In a microsecond at the top clock rate. `flops` is by a kernel's `arithmetic`."""

    flops: dict[str, float]
    bytes: float

    @staticmethod
    def of(description: Mapping[str, Any]) -> "Peaks | None":
        """From an engine's description. None for the CPU, and for a GPU that is not listed."""
        target, device = description["target"], description["specifications"]
        rates = device.get("flops_a_cycle")
        if not rates or not all(device.values()):
            return None
        cycles = target["multiprocessors"] * device["kilohertz"] / 1e3
        transfers = 2 * device["memory_kilohertz"] / 1e3
        return Peaks(
            {name: rate * cycles for name, rate in rates.items()},
            transfers * device["memory_bus_bits"] / 8,
        )

    def rate(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """A kernel with no work of its own shares that of the last one of its tactic before it."""
        firsts: list[int] = []
        latest: dict[str, int] = {}
        times = [0.0] * len(kernels)
        for index, kernel in enumerate(kernels):
            if kernel.bytes or kernel.tactic not in latest:
                latest[kernel.tactic] = index
            firsts.append(latest[kernel.tactic])
            times[firsts[-1]] += kernel.time_us or 0
        pairs = zip(kernels, firsts, strict=True)
        return [self._rated(kernel, kernels[first], times[first]) for kernel, first in pairs]

    def _rated(self, kernel: Kernel, first: Kernel, time: float) -> Kernel:
        if not first.bytes or not time:
            return kernel
        least = {
            "compute": first.flops / self.flops.get(first.arithmetic, self.flops["f32"]),
            "memory": first.bytes / self.bytes,
        }
        bound = max(least, key=least.__getitem__)
        # What stays in the cache, or is fetched under the kernel before, can beat the limit.
        return replace(kernel, bound=bound, utilization=min(least[bound] / time, 1))
