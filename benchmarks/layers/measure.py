"""Builds a layer, and compares its engine with eager for error and for the device's time."""

import copy
import time
from collections.abc import Callable, Iterable
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

import cupola
from benchmarks.case import distance
from benchmarks.peers import cudnn_flag
from benchmarks.results import Record
from benchmarks.workloads import cast
from cupola.base import stopwatch

_CALLS = 5


class Built:
    """Make and use it under `torch.no_grad()`. Making it times only the build."""

    def __init__(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._module, self._inputs = module, inputs
        start = time.perf_counter()
        self._engine = cupola.compile(module, inputs, verify=False, fallback=False)
        self._build_seconds = time.perf_counter() - start

    def record(self) -> Record:
        time_us, kernels = self._device_time(self._engine), self._engine.report.kernels
        if len(kernels) > 1:
            kernels = self._engine.profile(*self._inputs).kernels
        return {
            "time_us": time_us,
            "eager_us": self._device_time(self._module),
            "build_seconds": self._build_seconds,
            **self._errors(),
            "kernels": [[x.tactic, time_us if x.time_us is None else x.time_us] for x in kernels],
        }

    def _device_time(self, call: Callable[..., object]) -> float:
        """Each call is queued behind a pause and timed by events, so the host does not count."""

        def run(mark: Callable[[], None]) -> None:
            for _ in range(_CALLS):
                call(*self._inputs)
                mark()

        run(lambda: None)
        return median(stopwatch.laps(run, self._inputs[0].device))

    def _errors(self) -> Record:
        with cudnn_flag("allow_tf32", False):
            wide = copy.deepcopy(self._module).double()(*cast(self._inputs, torch.float64))

        def error(call: Callable[..., Any]) -> float:
            return max(
                map(distance, _listed(call(*self._inputs)), map(Tensor.double, _listed(wide)))
            )

        eager_error = error(self._module)
        if any(kernel.arithmetic == "tf32" for kernel in self._engine.report.kernels):
            # PyTorch allows TF32 there, whether or not its library takes it at these sizes.
            eager_error = max(eager_error, error(self._with_tf32_inputs))
        return {"error": error(self._engine), "tolerance": max(3 * eager_error, 1e-5)}

    def _with_tf32_inputs(self, *inputs: Tensor) -> Any:
        return self._module(*cast(cast(inputs, torch.half), torch.float))


def _listed(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def shortfall(record: Record) -> str:
    """Why a layer does not pass, or nothing if it does."""
    if "failure" in record:
        return "failed"
    faults = {
        "wrong": not record["error"] <= record["tolerance"],
        "slower": record["time_us"] > 1.05 * record["eager_us"] + 1,
        "slow to build": record["build_seconds"] > 10,
    }
    return ", ".join(name for name, is_found in faults.items() if is_found)


def mean_gain(records: Iterable[Record]) -> float:
    """The geometric mean of eager's time over the engine's."""
    return geometric_mean(
        [x["eager_us"] / x["time_us"] for x in records if x.get("time_us")] or [1]
    )


def line(name: str, record: Record) -> str:
    if "failure" in record:
        return f"{name:28} failed: {record['failure']}"
    kernels = [f"{tactic} {time:.1f}" for tactic, time in record["kernels"]]
    if len(kernels) > 8:
        kernels[6:] = [f"and {len(kernels) - 6} more"]
    return (
        f"{name:28} {record['time_us']:8.1f} µs, eager {record['eager_us']:8.1f}, "
        f"error {record['error']:.0e} of {record['tolerance']:.0e}, "
        f"built in {record['build_seconds']:.1f} s [{', '.join(kernels)}] "
        f"{record.get('drawn', '')} {shortfall(record).upper()}"
    ).rstrip()
