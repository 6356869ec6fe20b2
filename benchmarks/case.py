"""A workload made ready on a device, with the yardsticks that every contender is held to."""

import gc
import math
import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.peers import Call, cudnn_flag
from benchmarks.results import Record
from benchmarks.workloads import Workload, cast

T = TypeVar("T")


def distance(output: Tensor, reference: Tensor) -> float:
    """The relative L2 distance, which is infinite for a wrong shape or a NaN."""
    if output.shape != reference.shape:
        return math.inf
    value = float((output.double() - reference).norm() / reference.norm())
    return math.inf if math.isnan(value) else value


class Case:
    """Make and use it under `torch.no_grad()`. Making it times nothing, and warms the libraries."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.dtype = workload.dtype if self.on_gpu else torch.float32
        if self.on_gpu and self.dtype == torch.float32:
            torch.set_float32_matmul_precision("high")  # TF32, which cuDNN allows by default.
        self.input_sets = workload.input_sets(device, self.dtype)
        self.inputs = self.input_sets[0]

        # Widening the rounded weights loses nothing, so the one model serves as its own reference.
        wide = torch.float32 if workload.is_large and self.dtype.itemsize < 4 else torch.float64
        self.model = workload.model(device).to(self.dtype).to(wide)
        with cudnn_flag("allow_tf32", False):
            self._references = [self.model(*cast(x, wide)).double() for x in self.input_sets[:2]]
        self.model.to(self.dtype)
        self.quantize, self.calibration = (
            workload.quantize,
            workload.calibration(device, self.dtype),
        )
        self.precision = "fp16" if workload.as_fp16 else None
        with torch.autocast(device.type, torch.float16, enabled=workload.as_fp16):
            self.tolerance = max(3 * self.error(self.model), 1e-5)
        self.sensitivity = distance(*self._references)
        # In bfloat16, a deep language model's bound is a tenth of its whole output.
        if not self.sensitivity > (2 if workload.is_large else 10) * self.tolerance:
            raise RuntimeError(
                f"this workload could hide a fault: two inputs give outputs {self.sensitivity:.1e} "
                f"apart, and the tolerance is {self.tolerance:.1e}"
            )

    def describe(self) -> Record:
        weights = [*self.model.parameters(), *self.model.buffers()]
        description: Record = {
            "dtype": str(self.dtype).removeprefix("torch."),
            "shapes": ["x".join(map(str, x.shape)) for x in self.inputs],
            "tolerance": self.tolerance,
            "sensitivity": self.sensitivity,
            "weight_bytes": sum(weight.nbytes for weight in weights),
        }
        if self.on_gpu:
            before = self.allocated()
            description["activation_bytes"] = self.peak(lambda: self.model(*self.inputs)) - before
        return description

    def error(self, call: Call) -> float:
        """The larger distance from the widened model, over two inputs.

        Both calls come before either comparison, so a reused output buffer shows as an error.
        """
        outputs = [call(*inputs) for inputs in self.input_sets[:2]]
        return max(map(distance, outputs, self._references))

    def timed(self, action: Callable[[], T]) -> tuple[T, float]:
        """The action's result, and the seconds until the device had finished it."""
        start = time.perf_counter()
        result = action()
        if self.on_gpu:
            torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def allocated(self) -> int:
        """Live bytes in PyTorch's GPU allocator."""
        gc.collect()
        return torch.cuda.memory_allocated() if self.on_gpu else 0

    def peak(self, action: Callable[[], object]) -> int:
        """The most that `allocated` reaches during the action."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        action()
        return torch.cuda.max_memory_allocated() if self.on_gpu else 0
