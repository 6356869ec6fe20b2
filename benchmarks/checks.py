"""What Cupola promises, as limits on the recorded results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.results import Record, Results
from benchmarks.workloads import CPU_WORKLOADS, WORKLOADS

MIB = 2**20


@dataclass(frozen=True)
class Check:
    """`figure(cupola, workload)` must be at most `limit`. A `KeyError` means not measured."""

    title: str
    figure: Callable[[Record, Record], float]
    limit: float
    unit: str = ""
    workloads: Sequence[str] = ()  # Empty for all of them.


@dataclass(frozen=True)
class Verdict:
    title: str
    status: str
    detail: str


def recorded(key: str, scale: float = 1) -> Callable[[Record, Record], float]:
    return lambda cupola, _: float(cupola[key] / scale)


def over_eager(key: str) -> Callable[[Record, Record], float]:
    return lambda cupola, workload: float(cupola[key] / workload[key])


def time_over(peer: str) -> Callable[[Record, Record], float]:
    return lambda cupola, workload: float(
        cupola["time_us"] / workload["contenders"][peer]["time_us"]
    )


def error_over_bound(cupola: Record, workload: Record) -> float:
    bound = (workload | cupola)["tolerance"]  # A quantised engine has its own.
    return math.inf if cupola["error"] is None else float(cupola["error"] / bound)


def memory_over_budget(cupola: Record, workload: Record) -> float:
    """From the allocator's count, where the three checks of its parts trust Cupola's report."""
    budget = workload["weight_bytes"] + workload["activation_bytes"] + 64 * MIB
    return float(cupola["memory_bytes"] / budget)


EVERYWHERE = (
    Check("Error, over its bound", error_over_bound, 1, "x"),
    Check("Loaded: outputs that differ", lambda cupola, _: not cupola["loaded_same_bits"], 0),
    Check("Loaded: kernels compiled", recorded("loaded_kernels_compiled"), 0),
)

CHECKS = {
    "cpu": (*EVERYWHERE, Check("Time, over eager", time_over("eager"), 2, "x")),
    "cuda": (
        *EVERYWHERE,
        Check(
            "Loaded: time, over fresh",
            lambda cupola, _: cupola["loaded_time_us"] / cupola["time_us"],
            1.02,
            "x",
        ),
        Check("Time, over TorchScript in a graph", time_over("torchscript_graph"), 1.1, "x"),
        Check("Host time", recorded("host_us"), 10, " µs"),
        Check(
            "Report: its rows' sum, off the call",
            lambda cupola, _: 100 * abs(cupola["report_rows_us"] / cupola["time_us"] - 1),
            15,
            "%",
        ),
        Check("Cold build", recorded("build_seconds"), 60, " s"),
        Check("ResNet-50: warm build", recorded("warm_build_seconds"), 8, " s", ["resnet50"]),
        Check("ResNet-50: load", recorded("load_seconds"), 0.5, " s", ["resnet50"]),
        # One copy of the weights, with room for padding and alignment.
        Check("Memory: weights, over eager", over_eager("weight_bytes"), 1.05, "x"),
        Check("Memory: activations, over eager", over_eager("activation_bytes"), 1, "x"),
        Check("Memory: workspace", recorded("workspace_bytes", MIB), 64, " MiB"),
        Check("Memory: total, over its budget", memory_over_budget, 1, "x"),
    ),
}


def judge(results: Results) -> list[Verdict]:
    backend = results.environment.get("backend", "cuda")
    everything = list(WORKLOADS if backend == "cuda" else CPU_WORKLOADS)
    everything += [name for name in results.workloads if name not in everything]
    return [_judge(check, check.workloads or everything, results) for check in CHECKS[backend]]


def _judge(check: Check, names: Sequence[str], results: Results) -> Verdict:
    figures: dict[str, float] = {}
    misses = []
    for name in names:
        try:
            workload = results.workloads[name]
            cupola = workload["contenders"]["cupola"]
            if "failure" in cupola:
                misses.append(f"{name} failed")
                continue
            figures[name] = check.figure(cupola, workload)
        except KeyError:
            continue
        if figures[name] > check.limit:
            misses.append(f"{name} {figures[name]:.4g}{check.unit}")

    title = f"{check.title} ≤ {check.limit:g}{check.unit}"
    if misses:
        return Verdict(title, "NOT MET", ", ".join(misses))
    if not figures:
        return Verdict(title, "not measured", "")
    status = "met" if len(figures) == len(names) else f"met on {len(figures)} of {len(names)}"
    worst = max(figures, key=figures.__getitem__)
    detail = f"at worst {figures[worst]:.3g}{check.unit} ({worst})" if check.limit else ""
    return Verdict(title, status, detail)
