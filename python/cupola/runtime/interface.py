"""All that Python must know to call a compiled model as the model was called."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cupola._core import Size, SizeBinder
from cupola.base import formula, layout
from cupola.base.formula import Formula, Source
from cupola.errors import InputError
from cupola.runtime import structure
from cupola.runtime.signature import Signature
from cupola.runtime.structure import Tree

Run: TypeAlias = Callable[..., Sequence[Any]]
Pack: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True)
class Interface:
    """Plain data, saved with the engine. Dtypes are named as in `torch`.

    Attributes:
        sources: Where a call finds each dynamic size.
        conditions: What the dynamic sizes must meet, beyond their `ranges`.
        output_shapes: With None for a size that depends on data. Format 1 has no shapes, nor has
            a model that returns a number read from a tensor.
        host_inputs: The inputs that are on the CPU, beside others on a GPU.
        written: The inputs that a call writes to.
        state: The buffers that a call writes to. The engines take them after the inputs.
        state_keys: The keys of the `state_dict` that each stored tensor goes by: several, if tied.
        model_keys: Every key of the model's `state_dict`. None in a file that does not list them.
        cached: The dtype, shape and digest of each weight that a constant was made from, by key.
        layouts: `[input, layout]` for each input whose layout changes what the model does.
        draws: Whether the model may draw random numbers.
        assertions: The message for each thing that a lone engine asserts of sizes that it counts.
        cases: If the model branches on its sizes, an interface for each case. This one then has
            the declared ranges, their `usual` sizes, and the first case's `result`.
    """

    signature: Signature
    result: Tree
    input_dtypes: list[str]
    output_dtypes: list[str]
    sources: dict[str, Source]
    conditions: list[Formula]
    ranges: dict[str, Sequence[Any]] = field(default_factory=dict)
    input_shapes: list[list[Formula]] | None = None
    output_shapes: "list[list[Formula | None]] | None" = None
    host_inputs: list[int] = field(default_factory=list, kw_only=True)
    written: list[int] = field(default_factory=list)
    state: list[str] = field(default_factory=list)
    state_keys: dict[str, list[str]] = field(default_factory=dict)
    model_keys: list[str] | None = None
    cached: dict[str, list[Any]] = field(default_factory=dict)
    layouts: list[list[Any]] = field(default_factory=list)
    draws: bool = True
    assertions: list[str] = field(default_factory=list)
    cases: list["Interface"] = field(default_factory=list)
    usual: dict[str, int] = field(default_factory=dict)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Interface":
        sources = {name: Source(**source) for name, source in data["sources"].items()}
        data = data | {"signature": Signature(**data["signature"]), "sources": sources}
        data["cases"] = list(map(Interface.from_json, data.get("cases", ())))
        return Interface(**data)

    def wrap(self, runner: Run, binder: SizeBinder) -> tuple[Callable[..., Any], Pack]:
        """Two functions for which `pack(run(*tensors))` is the model's result.

        The usual cases take no Python frame at all, since a whole call has only microseconds.
        """
        leaves = [leaf for _, leaf in structure.leaves_of(self.result)]
        has_sizes = any("size" in leaf for leaf in leaves)
        if any(has_sizes or case.result != self.result for case in self.cases):
            builders = [structure.builder(case.result) for case in self.cases]
            return self.with_case(runner), lambda x: builders[x[1]](x[0], x[2])
        if self.conditions or self.layouts or has_sizes:
            build = structure.builder(self.result)
            return self.with_sizes(runner, binder), lambda pair: build(*pair)
        if "tensor" in self.result:
            return runner, operator.itemgetter(self.result["tensor"])
        if self.result.get("class") == ["builtins", "tuple"] and self.result["children"] == leaves:
            if leaves == [{"tensor": index} for index in range(len(leaves))]:
                return runner, tuple
            if len(leaves) > 1:
                return runner, _flat_tuple(leaves)
        build = structure.builder(self.result)
        return runner, lambda outputs: build(outputs, {})

    def all_written(self) -> list[int]:
        """The positions of the written inputs and of the state, among a run's tensors."""
        count = len(self.input_dtypes)
        return [*self.written, *range(count, count + len(self.state))]

    def size_binder(self) -> SizeBinder:
        """For a model that is not one engine, which has its own."""
        symbols = {name: Size.symbol(name, *bounds) for name, bounds in self.ranges.items()}
        shapes = [[formula.evaluate(x, symbols) for x in each] for each in self.input_shapes or []]
        return SizeBinder(self.signature.input_names(), shapes)

    def bind(self, binder: SizeBinder, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The dynamic sizes, given the inputs' shapes. The core has no symbol for a fixed one."""
        fixed = {name: low for name, (low, high) in self.ranges.items() if low == high}
        return fixed | binder.bind(shapes[: len(self.input_dtypes)])

    def chooser(self) -> Callable[..., tuple[int, dict[str, int]]]:
        """A function from the inputs' shapes to the first case that takes them, and its sizes."""
        declared, binders = self.size_binder(), [case.size_binder() for case in self.cases]

        @functools.lru_cache(maxsize=4096)
        def choose(*shapes: Sequence[int]) -> tuple[int, dict[str, int]]:
            for index, (case, binder) in enumerate(zip(self.cases, binders, strict=True)):
                with contextlib.suppress(InputError):
                    sizes = case.bind(binder, shapes)
                    if formula.all_hold(case.conditions, sizes):
                        return index, sizes
            declared.bind(shapes)  # It says more, if they are outside the ranges.
            pairs = zip(self.signature.input_names(), shapes, strict=True)
            found = " and ".join(f"'{name}' has shape {list(shape)}" for name, shape in pairs)
            raise InputError(
                f"{found}, but the model was captured for no such sizes. The report's notices say "
                "which are not served, and why"
            )

        return choose

    def traced_sizes(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The dynamic sizes as PyTorch's own symbols, for a trace. The call itself checks them."""
        return {
            name: source.solve(tensors[source.input].shape[source.axis])
            for name, source in self.sources.items()
        }

    def with_sizes(
        self, runner: Run, binder: SizeBinder
    ) -> Callable[..., tuple[Sequence[Any], dict[str, int]]]:
        """Checks layouts and conditions, and returns the dynamic sizes beside the outputs."""
        count = len(self.input_dtypes)

        @functools.lru_cache(maxsize=256)
        def solve(*shapes: Sequence[int]) -> tuple[dict[str, int], "Formula | None"]:
            sizes = self.bind(binder, shapes)
            unmet = (each for each in self.conditions if not formula.all_hold([each], sizes))
            return sizes, next(unmet, None)

        def run(*tensors: Any) -> tuple[Sequence[Any], dict[str, int]]:
            try:
                sizes, unmet = solve(*[each.shape for each in tensors[:count]])
            except AttributeError:
                runner(*tensors)  # Raises the error that names the argument.
                raise
            if unmet is not None:
                raise InputError(self._explain(unmet, tensors))
            for index, expected in self.layouts:
                self._check_layout(index, expected, tensors[index])
            return runner(*tensors), sizes

        return run

    def checked(self, runner: Run, binder: SizeBinder) -> Run:
        """The same with the outputs alone."""
        run = self.with_sizes(runner, binder)
        return lambda *tensors: run(*tensors)[0]

    def with_case(self, runner: Run) -> Callable[..., tuple[Sequence[Any], int, dict[str, int]]]:
        """Returns the outputs, the position of the call's case, and that case's sizes."""
        choose, count = self.chooser(), len(self.input_dtypes)
        return lambda *tensors: (runner(*tensors), *choose(*[x.shape for x in tensors[:count]]))

    def _check_layout(self, index: int, expected: layout.Layout, tensor: Any) -> None:
        if not layout.fits(expected, tensor.shape, strides := _strides_of(tensor)):
            raise InputError(
                f"input '{self.signature.input_names()[index]}' has the strides {strides}, but the "
                f"engine takes only such as {layout.strides_for(expected, tensor.shape)}. The "
                "model depends on them, as one does that writes to what contiguous() or reshape() "
                "gives: compile it again with such an example"
            )

    def _explain(self, condition: Formula, tensors: Sequence[Any]) -> str:
        inputs = self.signature.input_names()
        names, found = {}, []
        for symbol in sorted(formula.symbols_in(condition)):
            source = self.sources[symbol]
            name = f"{inputs[source.input]}.shape[{source.axis}]"
            found.append(f"{name} is {tensors[source.input].shape[source.axis]}")
            name = f"({name} - {source.offset})" if source.offset else name
            names[symbol] = f"({name} // {source.scale})" if source.scale > 1 else name
        text = formula.spell(condition, names)
        return (
            f"{' and '.join(found)}, but the model was captured for sizes where "
            f"{text[1:-1] if text.startswith('(') else text}: compile it separately for such sizes"
        )


def _strides_of(array: Any) -> list[int]:
    """In elements. An array that does not tell, as JAX's, is row-major."""
    if hasattr(array, "stride"):
        return list(array.stride())
    if hasattr(array, "strides"):
        return [stride // array.itemsize for stride in array.strides]
    return layout.strides_for([], array.shape)


def _flat_tuple(leaves: Sequence[Tree]) -> Pack:
    """Packs two or more tensors and constants into a tuple."""
    constants = tuple(structure.value_of(leaf) for leaf in leaves if "tensor" not in leaf)
    positions = iter(range(-len(constants), 0))
    pick = operator.itemgetter(
        *(leaf["tensor"] if "tensor" in leaf else next(positions) for leaf in leaves)
    )
    return lambda outputs: pick(outputs + constants)
