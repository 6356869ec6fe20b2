"""The results as Markdown tables, padded so that they also read well in a terminal."""

from collections.abc import Sequence

from benchmarks.checks import MIB, judge
from benchmarks.peers import PEERS
from benchmarks.results import Record, Results
from benchmarks.workloads import WORKLOADS

LABELS = {name: peer.label for name, peer in PEERS.items()} | {"cupola": "Cupola"}


def microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 99.95 else f"{value:,.0f}"


def best_peer(measured: dict[str, Record]) -> Record | None:
    peers = (record for name, record in measured.items() if name != "cupola")
    return min(peers, key=lambda record: record["time_us"], default=None)


def times(results: Results) -> str:
    """Microseconds a call, with a column for each contender that was run."""
    workloads = {
        name: results.workloads[name]["contenders"]
        for name in WORKLOADS
        if name in results.workloads
    }
    columns = [name for name in LABELS if any(name in run for run in workloads.values())]
    rows = []
    for workload, run in workloads.items():
        measured = results.measured(workload)
        cells = dict.fromkeys(run, "failed")
        cells |= {name: microseconds(record["time_us"]) for name, record in measured.items()}
        best, cupola = best_peer(measured), measured.get("cupola")
        gain = f"{best['time_us'] / cupola['time_us']:.2f}x" if best and cupola else ""
        rows.append([f"`{workload}`", *(cells.get(name, "") for name in columns), gain])
    header = ["µs a call", *(LABELS[name] for name in columns), "Speed-up over best peer"]
    return _markdown(header, rows)


def details(results: Results) -> str:
    """Cupola's other figures, with eager's in brackets."""
    header = ["Cupola (eager)", "Latency, µs", "Host, µs", "Kernels", "Build, s", "Load, s"]
    header += ["Memory, MiB", "Error"]
    rows = []
    for workload in WORKLOADS:
        measured = results.measured(workload)
        if cupola := measured.get("cupola"):
            memory, error = _memory(cupola), _error(cupola)
            if eager := measured.get("eager"):
                memory += f" ({_memory(eager)})" if memory else ""
                error += f" ({_error(eager)})"
            rows.append(
                [
                    f"`{workload}`",
                    microseconds(cupola["latency_us"]),
                    microseconds(cupola["host_us"]),
                    str(cupola["kernels"]),
                    f"{cupola['build_seconds']:.1f}",
                    f"{cupola['load_seconds']:.2f}",
                    memory,
                    error,
                ]
            )
    return _markdown(header, rows)


def checks(results: Results) -> str:
    rows = [[verdict.title, verdict.status, verdict.detail] for verdict in judge(results)]
    return _markdown(["Check", "Status", "Detail"], rows, numeric=False)


def summary(results: Results) -> str:
    return "\n\n".join(table(results) for table in (times, details, checks))


def progress(workload: str, contender: str, record: Record) -> str:
    """One line for a measurement as it arrives."""
    outcome = (
        f"FAILED: {record['failure']}"
        if "failure" in record
        else f"{microseconds(record['time_us']):>9} µs, host {microseconds(record['host_us'])} µs, "
        f"error {_error(record)}, built in {record['build_seconds']:.1f} s"
    )
    return f"{workload:14} {contender:18} {outcome}"


def _memory(record: Record) -> str:
    return f"{record['memory_bytes'] / MIB:,.0f}" if "memory_bytes" in record else ""


def _error(record: Record) -> str:
    return "inf" if record["error"] is None else f"{record['error']:.1e}"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: bool = True) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    right = [numeric and index > 0 for index in range(len(header))]
    # A long last column of text is left ragged, so that it does not widen every line.
    widths[-1] = widths[-1] if numeric else len(header[-1])
    rule = ["-" * (width - 1) + (":" if r else "-") for width, r in zip(widths, right, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.rjust(width) if r else cell.ljust(width)
            for cell, width, r in zip(cells, widths, right, strict=True)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))
