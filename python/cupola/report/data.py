"""What `compile` built, where its time goes, and how it compared with PyTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from cupola.base.text import printable

LAUNCH, SIDE_BY_SIDE = "launch overhead", "branches side by side"

# A kernel is named for the first of these that it has.
_MAIN_OPS = (
    "attention",
    "convolution",
    "matmul",
    "pool",
    "scan",
    "sort",
    "search",
    "bag",
    "scatter",
    "reduce",
)


@dataclass(frozen=True)
class Kernel:
    """One kernel launch or library call.

    `ops`, `modules` and `sources` say what it computes, and where the model asked for that. A
    region that takes several kernels has its `microseconds` on the first. Kernels that share one
    piece of work, as those of a sort do, have its `flops` and `bytes` on their first.

    Attributes:
        microseconds: Its region's time alone, when it was tuned; 0 if it was not timed.
        name: Unique in the report, and the same whichever tactic wins.
        flops: Of its matmuls, convolutions and attention, which compute in `arithmetic`.
        bytes: The least that it must read and write.
        time_us: In a call, from its predecessor's end to its own. None if not profiled.
        bound: "compute" or "memory": the limit of the GPU that its work is nearer to.
        utilization: How near, from 0 to 1.
    """

    kind: str
    tactic: str
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    sources: tuple[str, ...]
    microseconds: float
    name: str = ""
    flops: int = 0
    bytes: int = 0
    arithmetic: str = ""
    time_us: float | None = None
    bound: str | None = None
    utilization: float | None = None

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Kernel":
        lists: dict[str, Any] = {key: tuple(data[key]) for key in ("ops", "modules", "sources")}
        return Kernel(**{**data, **lists})


@dataclass(frozen=True)
class Fallback:
    """One op that runs in PyTorch, why, and where the model asked for it."""

    op: str
    reason: str
    module: str
    source: str

    @property
    def place(self) -> str:
        return printable(f"{self.source} in '{self.module}'" if self.module else self.source)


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
    share of elements that differ. Under `quantize`, eager simulates the same quantisation for it.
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


@dataclass(frozen=True)
class LayerFormat:
    """What `quantize` made of a layer, and why. A format is such as "int8", or None for floats."""

    module: str
    source: str
    weights: str | None
    activations: str | None
    reason: str


@dataclass(frozen=True)
class Quantization:
    """What `quantize` did.

    Attributes:
        error: The distance from the unquantised model, as a `Comparison` has it from eager. None
            once the weights have changed, or if it is not finite.
        simulated_error: That of the same quantisation, simulated in PyTorch.
        measured_on: The calls that both were measured on, in words.
        has_fixed_scales: Whether calibration fixed the range of any layer's input.
    """

    mode: str
    max_error: float | None
    error: float | None
    simulated_error: float | None
    measured_on: str
    layers: list[LayerFormat]
    has_fixed_scales: bool = False

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Quantization":
        layers: dict[str, Any] = {"layers": [LayerFormat(**x) for x in data["layers"]]}
        return Quantization(**{**data, **layers})


@dataclass(frozen=True)
class PyTorchCall:
    """An op between engines, with how many kernels come before it, and its time on the device."""

    op: str
    position: int
    time_us: float


@dataclass(frozen=True)
class Profile:
    """One call's times, as in a `Timing`, and what goes into `time_us` besides the kernels.

    Attributes:
        launch_us: How long the device has nothing to run.
        side_by_side_us: What running independent kernels at once takes off their sum.
    """

    time_us: float
    latency_us: float
    host_us: float
    launch_us: float
    side_by_side_us: float
    in_pytorch: list[PyTorchCall]

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Profile":
        calls: dict[str, Any] = {"in_pytorch": [PyTorchCall(**x) for x in data["in_pytorch"]]}
        return Profile(**{**data, **calls})


@dataclass(frozen=True, repr=False)
class Findings:
    """The data of a `Report`. `comparison` and `profile` are None where they were not measured.

    If the model has several `cases`, each has words for its sizes, and the kernels are of one.
    """

    target: Target
    kernels: list[Kernel]
    memory: Memory
    build_seconds: float
    comparison: Comparison | None
    notices: list[str]
    engines: int = 1
    fallbacks: list[Fallback] = field(default_factory=list)
    profile: Profile | None = None
    versions: dict[str, str] = field(default_factory=dict)
    cases: list[str] = field(default_factory=list)
    quantization: Quantization | None = None

    @classmethod
    def of(
        cls,
        descriptions: Sequence[Mapping[str, Any]],
        place: str,
        fallbacks: Sequence[Fallback],
        other_weights: int,
    ) -> Self:
        """From each engine's description, and the bytes that are held beside the engines.

        `place` stands for the architecture if there is no engine.
        """
        target = descriptions[0]["target"] if descriptions else {"architecture": place, "name": ""}
        weights, activations, workspace = (
            sum(each["memory"][key] for each in descriptions)
            for key in ("weights", "activations", "workspace")
        )
        return cls(
            Target(target["architecture"], target["name"]),
            list(_named([step for each in descriptions for step in each["steps"]])),
            Memory(weights + other_weights, activations, workspace),
            build_seconds=0,
            comparison=None,
            notices=[],
            engines=len(descriptions),
            fallbacks=list(fallbacks),
        )

    def rows(self) -> dict[str, float]:
        """The microseconds that add up to a call, by name. Empty if it was not profiled."""
        if self.profile is None:
            return {}
        rows = {kernel.name: kernel.time_us or 0 for kernel in self.kernels}
        return rows | self.other_rows()

    def other_rows(self) -> dict[str, float]:
        """Those of `rows` that are no kernel."""
        rows: dict[str, float] = {}
        if profile := self.profile:
            for call in profile.in_pytorch:
                name = f"{call.op} in PyTorch"
                rows[name] = rows.get(name, 0) + call.time_us
            if profile.side_by_side_us:
                rows[SIDE_BY_SIDE] = -profile.side_by_side_us
            rows[LAUNCH] = profile.launch_us
        return rows


def _named(steps: Sequence[Mapping[str, Any]]) -> Iterator[Kernel]:
    seen = Counter[str]()
    for step in steps:
        ops = step["ops"] or ["copy"]
        op = next((op for op in _MAIN_OPS if op in ops), ops[-1])
        name = " ".join([*[*step["modules"], *step["sources"]][:1], op])
        seen[name] += 1
        yield Kernel.from_json({**step, "name": name + f" #{seen[name]}" * (seen[name] > 1)})
