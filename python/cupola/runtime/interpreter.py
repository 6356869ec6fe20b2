"""Follows a routine of engines and ATen calls. `build.routine` describes the data."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from cupola.base import formula
from cupola.base.torch_private import sym_sqrt, unwrapped
from cupola.errors import EngineFileError
from cupola.runtime import batched_nms  # noqa: F401 (it defines an operator)
from cupola.runtime.trimming import trimmed_to

Routine: TypeAlias = dict[str, Any]
Sizes: TypeAlias = Mapping[str, int]

_OPERATORS = """getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_
    xor lshift rshift"""

# What export uses on numbers that are read from tensors.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{
        name: getattr(torch, name)
        for name in ("sym_min", "sym_max", "sym_not", "sym_int", "sym_float", "sym_ite", "sym_sum")
    },
    "sqrt": sym_sqrt,
    "round": round,
}
# Those whose arguments are all that they need, in this process or another.
HIGHER_ORDER = (
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention"),
    *("auto_functionalized", "auto_functionalized_v2"),
)


@dataclass(frozen=True)
class Interpreter:
    engines: Sequence[Callable[..., Sequence[torch.Tensor]]]
    stored: Mapping[str, torch.Tensor]
    device: torch.device

    def prepare(
        self, routine: Routine, watch: Callable[[Any], None] | None = None
    ) -> Callable[[Sequence[Any], Sizes], Any]:
        """A function of the routine's inputs and the dynamic sizes.

        It shows `watch` the result of each step.
        """
        return _Function(self).of(routine, watch)  # type: ignore[no-any-return]


class _Function:
    """Writes a routine as a Python function, so that a step costs no more than a line of eager's.

    The source has only numbered variables and constants: nothing in a file is ever read as Python.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._constants: dict[str, Any] = {}
        self._variables: dict[str, str] = {}

    def of(self, routine: Routine, watch: Callable[[Any], None] | None) -> Any:
        last_reads = {x: i for i, step in enumerate(routine["steps"]) for x in reads_of(step)}
        kept = set(_values_in(routine["outputs"]))
        lines = [f"{self._targets(routine['inputs'])} = inputs"]
        for index, step in enumerate(routine["steps"]):
            call, targets = self._call(step), self._targets(results_of(step))
            lines.append(f"{targets if 'engine' in step else targets[1:-1]} = {call}")
            if watch:
                lines.append(f"{self._constant(watch)}({targets})")
            spent = (x for x in set(reads_of(step)) - kept if last_reads[x] == index)
            lines += (f"del {self._variables[name]}" for name in spent)
        lines.append(f"return {self._expression(routine['outputs'])}")
        defined: dict[str, Any] = {}
        exec("\n ".join(["def routine(inputs, sizes):", *lines]), self._constants, defined)
        return defined["routine"]

    def _targets(self, names: Sequence[str]) -> str:
        variables = [self._variables.setdefault(x, f"v{len(self._variables)}") for x in names]
        return f"[{', '.join(variables)}]"

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _call(self, step: dict[str, Any]) -> str:
        arguments = list(map(self._expression, step["args"]))
        if step.get("kwargs"):
            arguments.append(f"**{self._expression({'dict': step['kwargs']})}")
        if "engine" not in step:
            function = unwrapped(find(step["call"]))
        else:
            function = self._interpreter.engines[step["engine"]]
            if "shapes" in step:
                function = trimmed_to(function, step["shapes"], step["assertions"])
        return f"{self._constant(function)}({', '.join(arguments)})"

    def _expression(self, argument: Any) -> str:
        match argument:
            case list():
                return f"[{', '.join(map(self._expression, argument))}]"
            case {"tuple": items}:
                return f"({''.join(f'{self._expression(x)}, ' for x in items)})"
            case {"dict": entries}:
                pairs = (f"{self._constant(k)}: {self._expression(x)}" for k, x in entries.items())
                return f"{{{', '.join(pairs)}}}"
            case {"value": name}:
                return self._variables[name]
            case {"sizes": _}:
                return "sizes"
            case {"size": size}:
                return f"{self._constant(functools.partial(formula.evaluate, size))}(sizes)"
            case {"carrier": symbol}:
                empty = torch.empty(0, dtype=torch.uint8, device=self._interpreter.device)
                return f"{self._constant(empty.new_empty)}((0, sizes[{self._constant(symbol)}]))"
        return self._constant(self._value(argument))

    def _value(self, argument: Any) -> Any:
        match argument:
            case {"stored": name}:
                return self._interpreter.stored[name]
            case {"device": name}:
                return self._interpreter.device if name is None else torch.device(name)
            case {"torch": name}:
                return getattr(torch, name)
            case {"float": text}:
                return float(text)
            case {"complex": text}:
                return complex(text)
            case {"op": name}:
                return find(name)
            case {"routine": routine}:
                run = self._interpreter.prepare(routine)
                return lambda *arguments: run(arguments, {})
        return argument


def reads_of(step: dict[str, Any]) -> Iterator[str]:
    return _values_in([step["args"], {"dict": step.get("kwargs", {})}])


def results_of(step: dict[str, Any]) -> list[str]:
    """An engine's counts are used up in trimming the others."""
    if "engine" not in step:
        return [step["result"]]
    return list(step["results"])[: -1 if "shapes" in step else None]


def _values_in(argument: Any) -> Iterator[str]:
    match argument:
        case {"value": name}:
            yield name
        case [*items] | {"tuple": items}:
            for item in items:
                yield from _values_in(item)
        case {"dict": entries}:
            yield from _values_in(list(entries.values()))


def find(name: str) -> Any:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise EngineFileError(
            f"the model calls torch.ops.{name}, which this process lacks: import the package that "
            "defines it before loading"
        ) from None
