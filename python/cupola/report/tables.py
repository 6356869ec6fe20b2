"""A report, for a terminal."""

import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from cupola.base.text import format_bytes, format_count, format_time, printable
from cupola.report.advice import advise
from cupola.report.data import Findings, Kernel, Quantization

_ROWS = 10


def render(report: Findings, *, every_kernel: bool = False) -> RenderableType:
    parts: list[RenderableType] = [_summary(report)]
    if report.fallbacks:
        parts += [Text(), _fallbacks(report)]
    if report.quantization and report.quantization.layers:
        parts += [Text(), _formats(report.quantization, every_layer=every_kernel)]
    if report.kernels or report.profile:
        parts += [Text(), _each_kernel(report) if every_kernel else _like_kernels(report)]
    if remarks := [*report.notices, *(f"Advice: {each}" for each in advise(report))]:
        parts += [Text(), *_cells(*(line for each in remarks for line in each.split("\n")))]
    return Group(*parts)


def to_text(renderable: RenderableType, width: int) -> str:
    text = io.StringIO()
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cells(*texts: str) -> list[Text]:
    """Names come from the user's model, and are neither markup nor terminal codes."""
    return [Text(printable(text)) for text in texts]


def _summary(report: Findings) -> Table:
    target = report.target
    place = f"{target.name} ({target.architecture})" if target.name else target.architecture
    memory = (f"{format_bytes(size)} {name}" for name, size in asdict(report.memory).items())
    rows = {
        "Target": place,
        "Built in": f"{report.build_seconds:.1f} s",
        "Coverage": _coverage(report),
        "Kernels": str(len(report.kernels)),
        "Memory": ", ".join(memory),
    }
    for index, sizes in enumerate(report.cases):
        rows[f"Case {index + 1}"] = sizes
    if quantization := report.quantization:
        rows["Quantised"] = _quantized(quantization)
    if comparison := report.comparison:
        ours, eager = comparison.time_us, comparison.eager_time_us
        ratio = f"{eager / ours:.2f}x as fast"
        rows["Time"] = f"{format_time(ours)} a call; eager {format_time(eager)} ({ratio})"
        rows["Error"] = f"{comparison.error:.1e} relative to eager"
        rows["Error"] += ", which simulates the quantisation" if quantization else ""
    if profile := report.profile:
        rows.setdefault("Time", f"{format_time(profile.time_us)} a call")
        if target.architecture != "cpu":
            host, latency = format_time(profile.host_us), format_time(profile.latency_us)
            rows["Host"] = f"{host} a call; {latency} until its result is ready"
    if report.versions:
        rows["Versions"] = ", ".join(map(" ".join, report.versions.items()))
    table = Table.grid(padding=(0, 2))
    for name, value in rows.items():
        table.add_row(Text(name, style="bold"), *_cells(value))
    return table


def _coverage(report: Findings) -> str:
    if not report.fallbacks:
        return "all in one engine"
    ops = format_count(len(report.fallbacks), "op")
    return f"{ops} in PyTorch, and {format_count(report.engines, 'engine')}"


def _quantized(found: Quantization) -> str:
    count = sum(layer.weights is not None for layer in found.layers)
    text = f"{found.mode}, {count} of {format_count(len(found.layers), 'layer')}"
    if found.error is None:
        return f"{text}; the error is not known"
    limit = "" if found.max_error is None else f" (max_error={found.max_error:g})"
    return f"{text}; error {found.error:.2g}{limit} on {found.measured_on}"


def _table(*numbers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _fallbacks(report: Findings) -> Table:
    """The calls from one line share a row, as those of a repeated layer do."""
    rows = Counter((each.op, each.source, each.reason) for each in report.fallbacks)
    table = _table("Count")
    for title in ("In PyTorch", "Source", "Reason"):
        table.add_column(title, overflow="fold")
    for row, count in rows.items():
        table.add_row(*_cells(str(count), *row))
    return table


def _formats(found: Quantization, *, every_layer: bool) -> Table:
    """Layers share a row if they are alike, unless `every_layer` is to have its own."""
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for layer in found.layers:
        name = layer.module or layer.source
        row = layer.weights or "float", layer.activations or "float", layer.reason
        rows[*row, name * every_layer].append(name)
    table = _table("Count")
    for title in ("Weights", "Input", "Why", "Layer" if every_layer else "Such as"):
        table.add_column(title, overflow="fold")
    for (*cells, _), names in rows.items():
        table.add_row(*_cells(str(len(names)), *cells, names[0]))
    return table


def _like_kernels(report: Findings) -> Table:
    """Like kernels share a row, and the rows that take longest come first."""
    groups: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
    for kernel in report.kernels:
        groups[kernel.tactic or kernel.kind, " ".join(kernel.ops)].append(kernel)
    rows = sorted(groups.items(), key=lambda row: (-_total(row[1]), -len(row[1])))
    if len(rows) > _ROWS:
        rest = [kernel for _, kernels in rows[_ROWS - 1 :] for kernel in kernels]
        rows[_ROWS - 1 :] = [(("others", ""), rest)]

    table = _table("Count", "Time", "Of limit")
    for title, width in (("Tactic", 26), ("Ops", 16), ("Such as", 20)):
        table.add_column(title, max_width=width, no_wrap=True)
    for (tactic, ops), kernels in rows:
        slowest = max(kernels, key=lambda kernel: _total([kernel]))
        where = next(filter(None, (*slowest.modules, *slowest.sources)), "")
        table.add_row(*_cells(str(len(kernels)), *_measures(kernels), tactic, ops, where))
    for name, time in report.other_rows().items():
        table.add_row(*_cells("", format_time(time), "", name))
    return table


def _each_kernel(report: Findings) -> Table:
    table = _table("Time", "Of limit")
    for title in ("Tactic", "Ops", "Modules", "Source"):
        table.add_column(title, overflow="fold")
    for kernel in report.kernels:
        places = ", ".join(kernel.modules), ", ".join(kernel.sources)
        tactic = kernel.tactic or kernel.kind
        table.add_row(*_cells(*_measures([kernel]), tactic, " ".join(kernel.ops), *places))
    for name, time in report.other_rows().items():
        table.add_row(*_cells(format_time(time), "", name))
    return table


def _measures(kernels: Sequence[Kernel]) -> tuple[str, str]:
    """Their time, and how near they are on average to the limit that binds most of it."""
    time = format_time(total) if (total := _total(kernels)) else "-"
    rated = [kernel for kernel in kernels if kernel.bound and kernel.time_us]
    if not rated:
        return time, "-"
    share = sum(_total([x]) * (x.utilization or 0) for x in rated) / _total(rated)
    bound = max(("compute", "memory"), key=lambda b: _total([x for x in rated if x.bound == b]))
    return time, f"{share:.0%} {bound:7}"


def _total(kernels: Sequence[Kernel]) -> float:
    return sum(x.microseconds if x.time_us is None else x.time_us for x in kernels)
