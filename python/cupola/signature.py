"""How the model's arguments map onto the engine's flat list of tensors."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument

from cupola import structure
from cupola.errors import InputError, UnsupportedError
from cupola.structure import Tree


@dataclass(frozen=True)
class Signature:
    """Plain data, saved with the engine.

    Attributes:
        positional: The parameters that may be given by position, in order.
        trees: What each parameter must be: as in the example, or else as its default.
        optional: The parameters whose default is what they must be.
    """

    positional: list[str]
    trees: dict[str, Tree]
    optional: list[str]

    @staticmethod
    def of(program: ExportedProgram, model: nn.Module | None) -> "Signature":
        leaves = iter(_input_leaves(program))
        args, kwargs = structure.from_spec(program.call_spec.in_spec, leaves)["children"]
        count = len(args["children"])
        parameters = inspect.signature(model.forward).parameters if model is not None else {}
        if model is not None:
            kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            positional = [name for name, each in parameters.items() if each.kind in kinds]
        else:
            call = program.module_call_graph[0].signature
            positional = list((call and call.forward_arg_names) or ())[:count]
        positional += [f"args[{index}]" for index in range(count - len(positional))]

        trees = dict(zip(positional, args["children"], strict=False))
        trees.update(zip(kwargs["keys"], kwargs["children"], strict=True))
        optional = []
        for name, parameter in parameters.items():
            default = structure.constant(parameter.default)
            if default and trees.setdefault(name, default) == default:
                optional.append(name)
        return Signature(positional, trees, optional)

    def input_names(self) -> list[str]:
        """What the user calls each of the engine's inputs."""
        names = {
            leaf["tensor"]: path
            for name, tree in self.trees.items()
            for path, leaf in structure.leaves_of(tree, name)
            if "tensor" in leaf
        }
        return [names[index] for index in range(len(names))]

    def is_flat(self) -> bool:
        """Whether the engine's inputs, passed by position, are a whole call."""
        required = [name for name in self.trees if name not in self.optional]
        trees = [self.trees.get(name) for name in self.positional[: len(required)]]
        return trees == [{"tensor": index} for index in range(len(required))]

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """The engine's inputs for a call. The tensors themselves are the runner's to check."""
        if len(args) > len(self.positional):
            raise InputError(f"got {len(args)} positional arguments, but {self._expected()}")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"argument '{name}' is given both by position and by keyword")
            given[name] = value
        tensors: dict[int, object] = {}
        for name, value in given.items():
            if name not in self.trees:
                raise InputError(f"got an unexpected argument '{name}': {self._expected()}")
            structure.gather(self.trees[name], value, name, tensors)
        for name in self.trees:
            if name not in given and name not in self.optional:
                raise InputError(f"argument '{name}' is missing: {self._expected()}")
        return [tensors[index] for index in range(len(tensors))]

    def _expected(self) -> str:
        names = dict.fromkeys([*self.positional, *self.trees])
        required = [name for name in names if name in self.trees and name not in self.optional]
        return f"the engine was compiled for ({', '.join(required)})"


def _input_leaves(program: ExportedProgram) -> list[Tree]:
    leaves: list[Tree] = []
    indices = itertools.count()
    for spec in program.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            continue
        if isinstance(spec.arg, TensorArgument):
            leaves.append({"tensor": next(indices)})
        elif isinstance(spec.arg, ConstantArgument) and (
            leaf := structure.constant(spec.arg.value)
        ):
            leaves.append(leaf)
        else:
            raise UnsupportedError(
                f"argument '{spec.arg.name}' is neither a tensor nor a constant: pass a number "
                "that varies as a tensor"
            )
    return leaves
