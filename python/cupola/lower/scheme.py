"""What `quantize=` has chosen for a program, and how the core is told of it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from cupola import _core
from cupola.lower.tensor import Tensor

Role = Literal["layer", "residual", "table"]

_IN_CORE = {"int8": "i8", "uint8": "u8", "fp8": "e4m3", "int4": "u8"}


@dataclass(frozen=True)
class Form:
    """How an op takes a layer's operands: the weights follow the `input` among its arguments."""

    input: int
    is_convolution: bool = False
    is_transposed: bool = False  # Whether the weights have the input's channels first.
    has_experts: bool = False  # Whether they are a stack of such matrices.

    def upright(self, weights: torch.Tensor) -> torch.Tensor:
        """With the result's channels first, those of all experts in turn, and then the input's."""
        if self.has_experts:
            return weights.mT.flatten(0, 1)
        return weights.transpose(0, 1) if self.is_transposed else weights

    def restored(self, upright: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """The inverse of that."""
        return upright.reshape(like.mT.shape).mT if self.has_experts else self.upright(upright)

    def axis(self, weights: torch.Tensor) -> int:
        """That of the input's channels, from the end."""
        return 1 - weights.dim()


@dataclass(frozen=True, eq=False)
class Choice:
    """How the layers that read one `input` are quantised.

    Attributes:
        name: Of their weights. Choices of one name have the same `smoothing` and `mean`.
        axis: That of the input's channels, from the end.
        weights: "int8", "fp8" or "int4". The last has a scale for each `group`.
        activations: "int8", "uint8", "fp8", or None to leave the input in floats.
        scale: None for one for each row, which each call finds.
        smoothing: Divides the input's channels, and multiplies the weights.
        mean: Of each channel, after smoothing. The biases make up for what rounding the weights
            does to it.
        others: The input's other readers, if they are to read it quantised too.
        tables: The embeddings that share the first layer's weights, and read them quantised too.
        noise: An estimate of the relative error in the layers' results.
    """

    name: str
    input: fx.Node
    axis: int
    layers: dict[fx.Node, Form]
    weights: str
    group: int = 0
    activations: str | None = None
    scale: torch.Tensor | None = None
    smoothing: torch.Tensor | None = None
    mean: torch.Tensor | None = None
    others: tuple[fx.Node, ...] = ()
    tables: tuple[fx.Node, ...] = ()
    noise: float = 0.0

    def role_of(self, reader: fx.Node) -> Role:
        return (
            "layer" if reader in self.layers else "table" if reader in self.tables else "residual"
        )


@dataclass(frozen=True)
class Scheme:
    choices: Sequence[Choice] = ()

    def read_by(self, node: fx.Node) -> Sequence[Choice]:
        return self._by_reader.get(node, ())

    @functools.cached_property
    def _by_reader(self) -> dict[fx.Node, list[Choice]]:
        found = defaultdict(list)
        for choice in self.choices:
            for node in (*choice.layers, *choice.others, *choice.tables):
                found[node].append(choice)
        return found


def substituted(
    node: fx.Node, args: Sequence[Any], choice: Choice, rounded: Callable[[Any], Any]
) -> tuple[Any, ...]:
    """A reader's arguments, with the input or the table `rounded`."""
    if node in choice.tables:
        return rounded(args[0]), *args[1:]
    form = choice.layers.get(node)

    def visit(given: Any, value: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(visit, given, value))
        return rounded(value) if given is choice.input else value

    return tuple(
        value if form and index != form.input else visit(given, value)
        for index, (given, value) in enumerate(zip(node.args, args, strict=True))
    )


class Marks:
    """Puts a `copy` wherever a scheme rounds a value, for the core to replace."""

    def __init__(self, scheme: Scheme, constant: Callable[[str, torch.Tensor], Any]) -> None:
        self._scheme, self._constant = scheme, constant
        self._copies: dict[tuple[Choice, Role], Tensor] = {}
        self._roundings: list[_core.Rounding] = []

    def on(self, node: fx.Node, args: Sequence[Any]) -> Sequence[Any]:
        for choice in self._scheme.read_by(node):
            mark = functools.partial(self._marked, choice, choice.role_of(node))
            args = substituted(node, args, choice, mark)
        return args

    def applied(self, graph: _core.Graph) -> _core.Graph:
        return graph.fake_quantized(self._roundings) if self._roundings else graph

    def _marked(self, choice: Choice, role: Role, x: Tensor) -> Tensor:
        if (choice, role) in self._copies:
            return self._copies[choice, role]
        scale = self._value_of(f"scale/{choice.input.name}/{choice.name}", choice.scale)
        smoothing = self._value_of(f"smoothing/{choice.name}", choice.smoothing)
        mean = self._value_of(f"mean/{choice.name}", choice.mean)
        copy = self._copies[choice, role] = x.builder.add("copy", [x])
        rounding = _core.Rounding(
            copy.value,
            choice.axis % x.rank,
            choice.activations and _IN_CORE[choice.activations],
            scale,
            smoothing,
            None if role == "residual" else _IN_CORE[choice.weights],
            choice.group,
            mean,
            is_table=role == "table",
        )
        self._roundings.append(rounding)
        if choice.activations == "fp8":  # Tensor cores sum it in about as many bits.
            x.builder.dtypes.add(torch.float16)
        return copy

    def _value_of(self, name: str, constant: torch.Tensor | None) -> int | None:
        return None if constant is None else int(self._constant(name, constant).value)
