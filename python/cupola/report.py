"""What `compile` built, and how it compared with PyTorch."""

import io
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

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
class Fallback:
    """One op that runs in PyTorch, why, and where the model asked for it."""

    op: str
    reason: str
    module: str
    source: str

    @property
    def place(self) -> str:
        return f"{self.source} in '{self.module}'" if self.module else self.source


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
    engines: int = 1
    fallbacks: list[Fallback] = field(default_factory=list)

    @staticmethod
    def of(
        descriptions: Sequence[Mapping[str, Any]],
        place: str,
        fallbacks: Sequence[Fallback],
        other_weights: int,
    ) -> "Report":
        """From each engine's description, and the bytes that are held beside the engines.

        `place` stands for the architecture if there is no engine.
        """
        target = descriptions[0]["target"] if descriptions else {"architecture": place, "name": ""}
        weights, activations, workspace = (
            sum(each["memory"][key] for each in descriptions)
            for key in ("weights", "activations", "workspace")
        )
        return Report(
            Target(target["architecture"], target["name"]),
            [_kernel(step) for each in descriptions for step in each["steps"]],
            Memory(weights + other_weights, activations, workspace),
            build_seconds=0,
            comparison=None,
            notices=[],
            engines=len(descriptions),
            fallbacks=list(fallbacks),
        )

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [self._summary()]
        if self.fallbacks:
            parts += [Text(), self._fallback_table()]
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
            "Coverage": self._coverage(),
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

    def _coverage(self) -> str:
        if not self.fallbacks:
            return "all in one engine"
        ops, engines = _count(len(self.fallbacks), "op"), _count(self.engines, "engine")
        return f"{ops} in PyTorch, and {engines}"

    def _fallback_table(self) -> Table:
        """The calls from one line share a row, as those of a repeated layer do."""
        rows = Counter((each.op, each.source, each.reason) for each in self.fallbacks)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("Count", justify="right")
        for title in ("In PyTorch", "Source", "Reason"):
            table.add_column(title, overflow="fold")
        for row, count in rows.items():
            table.add_row(*map(Text, (str(count), *row)))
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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _total(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.microseconds for kernel in kernels)


def format_time(microseconds: float) -> str:
    """Three significant digits, in the unit that suits them."""
    if microseconds < 999.5:
        return f"{microseconds:.3g} µs"
    if microseconds < 999.5e3:
        return f"{microseconds / 1e3:.3g} ms"
    return f"{microseconds / 1e6:.2f} s"


def _format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} B"
