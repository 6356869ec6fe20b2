"""All that Python must know to call an engine as the model was called."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from cupola import formula, structure
from cupola.errors import InputError
from cupola.formula import Formula
from cupola.signature import Signature
from cupola.sizes import Source
from cupola.structure import Tree

Run: TypeAlias = Callable[..., tuple[torch.Tensor, ...]]
Pack: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True)
class Interface:
    """Plain data, saved with the engine. Dtypes are named as in `torch`."""

    signature: Signature
    result: Tree
    input_dtypes: list[str]
    output_dtypes: list[str]
    sources: dict[str, Source]
    conditions: list[Formula]

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Interface":
        sources = {name: Source(**source) for name, source in data["sources"].items()}
        data = data | {"signature": Signature(**data["signature"]), "sources": sources}
        return Interface(**data)

    def wrap(self, runner: Run) -> tuple[Callable[..., Any], Pack]:
        """Two functions for which `pack(run(*tensors))` is the model's result.

        The usual cases take no Python frame at all, since a whole call has only microseconds.
        """
        leaves = [leaf for _, leaf in structure.leaves_of(self.result)]
        if self.conditions or any("size" in leaf for leaf in leaves):
            build = structure.builder(self.result)
            return self._with_sizes(runner), lambda pair: build(*pair)
        if "tensor" in self.result:
            return runner, operator.itemgetter(self.result["tensor"])
        if self.result.get("class") == ["builtins", "tuple"] and self.result["children"] == leaves:
            if leaves == [{"tensor": index} for index in range(len(leaves))]:
                return runner, tuple
            if len(leaves) > 1:
                return runner, _flat_tuple(leaves)
        build = structure.builder(self.result)
        return runner, lambda outputs: build(outputs, {})

    def _with_sizes(self, runner: Run) -> Callable[..., Any]:
        """Checks the conditions on the dynamic sizes, and returns those beside the outputs."""
        sources = list(self.sources.values())

        @functools.lru_cache(maxsize=256)
        def solve(*extents: int) -> tuple[dict[str, int], "Formula | None"]:
            sizes = dict(zip(self.sources, map(Source.solve, sources, extents), strict=True))
            unmet = (each for each in self.conditions if not formula.evaluate(each, sizes))
            return sizes, next(unmet, None)

        def run(*tensors: Any) -> tuple[tuple[torch.Tensor, ...], dict[str, int]]:
            try:
                sizes, unmet = solve(*[tensors[each.input].shape[each.axis] for each in sources])
            except (AttributeError, IndexError, ZeroDivisionError):
                runner(*tensors)  # Raises the error that names the argument.
                raise
            if unmet is not None:
                raise InputError(self._explain(unmet, tensors))
            return runner(*tensors), sizes

        return run

    def _explain(self, condition: Formula, tensors: Sequence[torch.Tensor]) -> str:
        inputs = self.signature.input_names()
        names, found = {}, []
        for symbol in sorted(formula.symbols_in(condition)):
            source = self.sources[symbol]
            name = f"{inputs[source.input]}.shape[{source.axis}]"
            found.append(f"{name} is {tensors[source.input].shape[source.axis]}")
            name = f"({name} - {source.offset})" if source.offset else name
            names[symbol] = f"({name} // {source.scale})" if source.scale > 1 else name
        return (
            f"{' and '.join(found)}, but the model was captured for sizes where "
            f"{formula.spell(condition, names)[1:-1]}: compile again with such an example"
        )


def _flat_tuple(leaves: Sequence[Tree]) -> Pack:
    """Packs two or more tensors and constants into a tuple."""
    constants = tuple(structure.value_of(leaf) for leaf in leaves if "tensor" not in leaf)
    positions = iter(range(-len(constants), 0))
    pick = operator.itemgetter(
        *(leaf["tensor"] if "tensor" in leaf else next(positions) for leaf in leaves)
    )
    return lambda outputs: pick(outputs + constants)
