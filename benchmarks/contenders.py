"""Measures one contender, a peer or Cupola, on a prepared case."""

import copy
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

import cupola
from benchmarks.case import Case
from benchmarks.peers import Peer, capture, cudnn_flag
from benchmarks.results import Record
from cupola._core import kernels_compiled
from cupola.base.memory import as_bytes
from cupola.base.timing import measure, measure_together


class BuiltPeer:
    """Building and measuring are apart, so that a slow build can share the machine."""

    def __init__(self, peer: Peer, case: Case, shared: bool = False) -> None:
        self._peer, self._case, self._shared = peer, case, shared
        self._allocated_before = case.allocated()
        model = copy.deepcopy(case.model)
        # PyTorch keys its cuDNN plans by `deterministic`. Setting it for a shared build makes
        # `measure` choose them again, on a quiet GPU.
        with cudnn_flag("benchmark", peer.in_graph), cudnn_flag("deterministic", shared):
            (self._call, self._inputs), self._seconds = case.timed(
                lambda: peer.build(model, case.inputs)
            )

    def measure(self) -> Record:
        case, call, inputs = self._case, self._call, self._inputs
        with cudnn_flag("benchmark", self._peer.in_graph):
            # TorchScript profiles its first calls, and only then fuses.
            _, warm_up_seconds = case.timed(lambda: [call(*inputs).shape for _ in range(3)])
            # Taken before capture, as the allocator does not count what a replay uses.
            memory = case.peak(lambda: call(*inputs)) - self._allocated_before
            build_seconds = self._seconds
            if self._peer.in_graph:
                call, capture_seconds = case.timed(lambda: capture(self._call, inputs))
                build_seconds += warm_up_seconds + capture_seconds
        record = asdict(measure(call, case.input_sets, case.device))
        record |= {"error": case.error(call), "build_seconds": build_seconds}
        if case.on_gpu:
            record["memory_bytes"] = memory
        if self._shared:
            record["build_shared"] = True
        return record


def measure_cupola(
    case: Case, cache: Path, scratch: Path | None, warm_build: bool, report: Path | None
) -> Record:
    """Compiles into `cache`, which is empty. With a `scratch` folder, also saves and loads."""
    os.environ["CUPOLA_CACHE_DIR"] = str(cache)
    build = partial(cupola.compile, case.model, case.inputs, precision=case.precision)
    if case.quantize:
        build = partial(build, quantize=case.quantize, calibration=case.calibration, max_error=None)
    allocated_before = case.allocated()
    fresh, build_seconds = case.timed(build)
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(f"{fresh.report}\n", encoding="utf-8")
    memory = fresh.report.memory
    record: Record = {
        "build_seconds": build_seconds,
        "kernels": len(fresh.report.kernels),
        "ops_in_pytorch": len(fresh.report.fallbacks),
        "report_rows_us": sum(fresh.report.rows().values()),
        "weight_bytes": memory.weights,
        "activation_bytes": memory.activations,
        "workspace_bytes": memory.workspace,
        "error": case.error(fresh),
    }
    if case.quantize:
        record |= _of_quantization(fresh, case)
    if case.on_gpu:  # Of the weights, only the state goes through PyTorch's allocator.
        allocated = case.peak(lambda: fresh(*case.inputs)) - allocated_before
        record["memory_bytes"] = memory.weights + allocated - sum(x.nbytes for x in fresh.buffers())
    if warm_build:
        record["warm_build_seconds"] = case.timed(build)[1]
    if scratch is None:
        return record | asdict(measure(fresh, case.input_sets, case.device))
    return record | _beside_loaded(fresh, case, scratch)


def _of_quantization(fresh: cupola.CompiledModule, case: Case) -> Record:
    """`verify` has held the engine to its simulation, whose error now bounds the engine's."""
    found, comparison = fresh.report.quantization, fresh.report.comparison
    if not (found and found.simulated_error and comparison):
        raise RuntimeError(f"not quantised, or not verified: {' '.join(fresh.report.notices)}")
    return {
        "tolerance": case.tolerance + 1.5 * found.simulated_error,
        "simulated_error": found.simulated_error,
        "distance_from_simulation": comparison.error,
        "quantized_layers": sum(layer.weights is not None for layer in found.layers),
    }


def _beside_loaded(fresh: cupola.CompiledModule, case: Case, scratch: Path) -> Record:
    """Saves and loads the engine, and times the two side by side."""
    path = scratch / "engine.cupola"
    _, save_seconds = case.timed(lambda: cupola.save(fresh, path))
    # With an empty cache, a kernel missing from the file has to be compiled, and so is counted.
    os.environ["CUPOLA_CACHE_DIR"] = str(scratch / "load-cache")
    compiled_before = kernels_compiled()
    loaded, load_seconds = case.timed(lambda: cupola.load(path))
    fresh_timing, loaded_timing = measure_together([fresh, loaded], case.input_sets, case.device)
    return {
        **asdict(fresh_timing),
        "save_seconds": save_seconds,
        "file_bytes": path.stat().st_size,
        "load_seconds": load_seconds,
        "loaded_time_us": loaded_timing.time_us,
        "loaded_same_bits": all(same_bits(fresh(*x), loaded(*x)) for x in case.input_sets),
        "loaded_kernels_compiled": kernels_compiled() - compiled_before,
    }


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Unlike `torch.equal`, tells the two zeros apart and lets a NaN match itself."""
    return a.shape == b.shape and torch.equal(as_bytes(a), as_bytes(b))
