"""What `compile` built, and how it compared with PyTorch."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from cupola.timing import format_time

_ROWS = 10


@dataclass(frozen=True)
class Kernel:
    """One kernel launch or library call.

    `ops`, `modules` and `sources` say what it computes, and where the model asked for that.
    `microseconds` is its region's time alone, on the region's first kernel; 0 if it was not timed.
    """

    kind: str
    tactic: str
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    sources: tuple[str, ...]
    microseconds: float


@dataclass(frozen=True)
class Memory:
    """Bytes on the device."""

    weights: int
    activations: int
    workspace: int


@dataclass(frozen=True)
class Target:
    """`architecture` is "cpu", or "sm_90" and the like. `name` is the GPU's model, if known."""

    architecture: str
    name: str


@dataclass(frozen=True)
class Comparison:
    """The engine beside eager PyTorch, on the examples.

    `error` is that of the worst output: the relative L2 distance, or for integers and booleans the
    share of elements that differ.
    """

    time_us: float
    eager_time_us: float
    error: float

    def to_json(self) -> dict[str, str]:
        """As text, since JSON has no infinity."""
        return {name: repr(value) for name, value in asdict(self).items()}

    @staticmethod
    def from_json(data: Mapping[str, str]) -> "Comparison":
        return Comparison(**{name: float(text) for name, text in data.items()})


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary. `comparison` is None where the engine was not verified."""

    target: Target
    kernels: list[Kernel]
    memory: Memory
    build_seconds: float
    comparison: Comparison | None
    notices: list[str]

    @staticmethod
    def of(
        description: Mapping[str, Any],
        build_seconds: float = 0,
        comparison: Comparison | None = None,
        notices: Sequence[str] = (),
    ) -> "Report":
        target, memory = description["target"], description["memory"]
        return Report(
            Target(target["architecture"], target["name"]),
            [_kernel(step) for step in description["steps"]],
            Memory(memory["weights"], memory["activations"], memory["workspace"]),
            build_seconds,
            comparison,
            list(notices),
        )

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [self._summary()]
        if self.kernels:
            parts += [Text(), self._kernel_table()]
        return Group(*parts, *map(Text, self.notices))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _summary(self) -> Table:
        target = self.target
        place = f"{target.name} ({target.architecture})" if target.name else target.architecture
        memory = (f"{_format_bytes(size)} {name}" for name, size in asdict(self.memory).items())
        rows = {
            "Target": place,
            "Built in": f"{self.build_seconds:.1f} s",
            "Kernels": str(len(self.kernels)),
            "Memory": ", ".join(memory),
        }
        if comparison := self.comparison:
            ours, eager = comparison.time_us, comparison.eager_time_us
            ratio = f"{eager / ours:.2f}x as fast"
            rows["Time"] = f"{format_time(ours)} a call; eager {format_time(eager)} ({ratio})"
            rows["Error"] = f"{comparison.error:.1e} relative to eager"
        table = Table.grid(padding=(0, 2))
        for name, value in rows.items():
            table.add_row(Text(name, style="bold"), Text(value))
        return table

    def _kernel_table(self) -> Table:
        """Like kernels share a row, and the rows that take longest come first."""
        groups: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
        for kernel in self.kernels:
            groups[kernel.tactic or kernel.kind, " ".join(kernel.ops)].append(kernel)
        rows = sorted(groups.items(), key=lambda row: (-_total(row[1]), -len(row[1])))
        if len(rows) > _ROWS:
            rest = [kernel for _, kernels in rows[_ROWS - 1 :] for kernel in kernels]
            rows[_ROWS - 1 :] = [(("others", ""), rest)]

        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("Count", justify="right")
        table.add_column("Time", justify="right", no_wrap=True)
        for title, width in (("Tactic", 20), ("Ops", 26), ("Such as", 30)):
            table.add_column(title, max_width=width, no_wrap=True)
        for (tactic, ops), kernels in rows:
            slowest = max(kernels, key=lambda kernel: kernel.microseconds)
            where = next(filter(None, (*slowest.modules, *slowest.sources)), "")
            time = format_time(_total(kernels)) if _total(kernels) else "-"
            table.add_row(*map(Text, (str(len(kernels)), time, tactic, ops, where)))
        return table


def _kernel(step: Mapping[str, Any]) -> Kernel:
    ops, modules, sources = (tuple(step[key]) for key in ("ops", "modules", "sources"))
    return Kernel(step["kind"], step["tactic"], ops, modules, sources, step["microseconds"])


def _total(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.microseconds for kernel in kernels)


def _format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
