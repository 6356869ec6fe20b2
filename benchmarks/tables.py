"""The results as Markdown tables, padded so that they also read well in a terminal."""

from collections.abc import Iterable, Sequence

from benchmarks.checks import MIB, judge
from benchmarks.peers import PEERS
from benchmarks.results import Record, Results
from benchmarks.workloads import GROUPS

LABELS = {name: peer.label for name, peer in PEERS.items()} | {"cupola": "Cupola"}


def microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 99.95 else f"{value:,.0f}"


def best_peer(measured: dict[str, Record]) -> Record | None:
    peers = (record for name, record in measured.items() if name != "cupola")
    return min(peers, key=lambda record: record["time_us"], default=None)


def speed_up(results: Results, workload: str) -> float | None:
    """Over the best peer. On a GPU, a peer that is in no CUDA graph is too easy a mark."""
    measured = results.measured(workload)
    best, cupola = best_peer(measured), measured.get("cupola")
    is_fair = results.environment.get("backend") == "cpu" or any(
        PEERS[name].in_graph for name in measured.keys() & PEERS.keys()
    )
    return best["time_us"] / cupola["time_us"] if best and cupola and is_fair else None


def group(results: Results, workloads: Iterable[str]) -> str:
    """A row for each workload that was run. A column in which nothing was measured is left out."""
    rows = [_row(results, name) for name in workloads if name in results.workloads]
    if not rows:
        return ""
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return markdown(header, [[row[column] for column in header] for row in rows])


def _row(results: Results, workload: str) -> dict[str, str]:
    entry, measured = results.workloads[workload], results.measured(workload)
    times = dict.fromkeys(entry["contenders"], "failed")
    times |= {name: microseconds(record["time_us"]) for name, record in measured.items()}
    cupola, gain = measured.get("cupola", {}), speed_up(results, workload)
    has_host = "host_us" in cupola and results.environment.get("backend") != "cpu"
    return {
        "µs a call": f"`{workload}`",
        **{label: times.get(name, "") for name, label in LABELS.items()},
        "Speed-up": f"{gain:.2f}x" if gain else "",
        "Host, µs": microseconds(cupola["host_us"]) if has_host else "",
        "Build, s": f"{cupola['build_seconds']:.0f}" if "build_seconds" in cupola else "",
        "Memory, MiB": f"{cupola['memory_bytes'] / MIB:,.0f}" if "memory_bytes" in cupola else "",
        "Error (bound)": f"{_error(cupola)} ({(entry | cupola)['tolerance']:.1e})"
        if "error" in cupola
        else "",
    }


def checks(results: Results) -> str:
    rows = [[verdict.title, verdict.status, verdict.detail] for verdict in judge(results)]
    return markdown(["Check", "Status", "Detail"], rows, numeric=False)


def summary(results: Results) -> str:
    groups = (group(results, workloads) for workloads in GROUPS.values())
    return "\n\n".join([*filter(None, groups), checks(results)])


def progress(workload: str, contender: str, record: Record) -> str:
    """One line for a measurement as it arrives."""
    outcome = (
        f"FAILED: {record['failure']}"
        if "failure" in record
        else f"{microseconds(record['time_us']):>9} µs, host {microseconds(record['host_us'])} µs, "
        f"error {_error(record)}, built in {record['build_seconds']:.1f} s"
    )
    return f"{workload:14} {contender:18} {outcome}"


def _error(record: Record) -> str:
    return "inf" if record["error"] is None else f"{record['error']:.1e}"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: bool = True) -> str:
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
