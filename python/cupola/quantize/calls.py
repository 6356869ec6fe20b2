"""The calls of `calibration`: read once, checked, and fitted to a program's inputs."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy
import torch
from torch import Tensor

from cupola.base import memory
from cupola.base.random_state import same_random_state
from cupola.base.torch_private import pytree
from cupola.build.build import Prepared
from cupola.errors import InputError
from cupola.runtime import structure

T = TypeVar("T")

# A loader may be huge or endless, and scales settle long before this.
_MOST_CALLS, _MOST_BYTES = 512, 2**31
_MOST_HELD_OUT = 8
_LABELS = ("label", "labels")


@dataclass(frozen=True)
class Call:
    """`number` counts from 0, as the user's own list would."""

    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def refuse(self, fault: str) -> NoReturn:
        raise InputError(f"calibration call {self.number}: {fault}") from None

    def tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]

    def without_labels(self) -> "Call":
        """As a `DataLoader` gives them: after the inputs, or by name."""
        kwargs = {name: value for name, value in self.kwargs.items() if name not in _LABELS}
        return replace(self, args=self.args[:-1], kwargs=kwargs)


@dataclass(frozen=True)
class Inputs:
    """A program's tensors, wherever they lie. They begin with those of `call`, if they have one."""

    call: Call | None
    tensors: list[Tensor]

    def for_program(self, prepared: Prepared) -> list[Tensor]:
        pairs = zip(self.tensors, prepared.examples, strict=True)
        return [x.to(example.tensor.device) for x, example in pairs]


def read(calibration: object, examples: Sequence[object] = ()) -> list[Call]:
    """A call may have `-inf` only if one of the `examples` has, as a mask does."""
    if isinstance(calibration, Tensor | numpy.ndarray | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise InputError(
            "calibration must be an iterable of calls, such as a list or a DataLoader, not a "
            f"{type(calibration).__name__}"
        )
    has_masks = any(isinstance(x, Tensor) and bool(x.isneginf().any()) for x in examples)
    calls, held = [], 0
    with same_random_state(torch.device("cpu")):  # A loader draws a seed.
        for number, item in enumerate(itertools.islice(calibration, _MOST_CALLS)):
            calls.append(call := _call_of(number, item))
            _check_values(call, has_masks)
            held += sum(x.nbytes for x in call.tensors())
            if held >= _MOST_BYTES and number:
                break
    if not calls:
        raise InputError("calibration has no calls. An iterator can be read only once")
    return calls


def hold_out(calls: Sequence[T]) -> tuple[list[T], list[T]]:
    """Those to calibrate on, and a quarter to measure on. A single one serves for both."""
    if len(calls) < 2:
        return list(calls), list(calls)
    count = min(max(len(calls) // 4, 1), _MOST_HELD_OUT)
    held = {len(calls) * (index + 1) // count - 1 for index in range(count)}
    return [x for i, x in enumerate(calls) if i not in held], [calls[i] for i in sorted(held)]


def fitted(calls: Sequence[Call], cases: Sequence[Prepared]) -> list[Inputs]:
    """Each call's tensors. A batch that no case takes is cut into those of the examples' size, of
    which the last may be short."""
    examples = [example.tensor for example in cases[0].examples]
    found = []
    for call in calls:
        tensors = _converted(call, _bound(call, cases[0]), cases[0])
        axes = _batched(tensors, examples)
        shapes = [
            [len(y), *x.shape[1:]] if index in axes else list(x.shape)
            for index, (x, y) in enumerate(zip(tensors, examples, strict=True))
        ]
        if any(takes(case, tensors) for case in cases):
            found.append(Inputs(call, tensors))
        elif axes and any(case.sizes.domain.has(shapes) for case in cases):
            size = len(examples[axes[0]])
            for start in range(0, len(tensors[axes[0]]), size):
                cut = [x[start : start + size] if i in axes else x for i, x in enumerate(tensors)]
                found.append(Inputs(call, cut))
        else:
            call.refuse(_misfit(tensors, cases[0]))
    return found[:_MOST_CALLS]


def filled(found: Sequence[Inputs], cases: Sequence[Prepared]) -> Iterator[Inputs]:
    """With the short batches joined, and what remains of them repeated to the examples' size."""
    examples = [example.tensor for example in cases[0].examples]
    short: dict[object, list[Inputs]] = defaultdict(list)
    for inputs in found:
        if any(takes(case, inputs.tensors) for case in cases):
            yield inputs
            continue
        axes = _batched(inputs.tensors, examples)
        shares = len(axes) < len(examples)  # Then the batch has a tensor that others lack.
        short[id(inputs) if shares else tuple(x.shape[1:] for x in inputs.tensors)].append(inputs)
    for alike in short.values():
        first = alike[0]
        axes = _batched(first.tensors, examples)
        size = len(examples[axes[0]])
        joined = {i: torch.split(torch.cat([x.tensors[i] for x in alike]), size) for i in axes}
        for part in range(len(joined[axes[0]])):
            tensors = list(first.tensors)
            for i in axes:
                tensors[i] = memory.resized(joined[i][part], [size, *tensors[i].shape[1:]])
            yield Inputs(first.call, tensors)


def takes(case: Prepared, tensors: Sequence[Tensor]) -> bool:
    return case.sizes.domain.has([x.shape for x in tensors])


def _call_of(number: int, item: Any) -> Call:
    def own(x: Any) -> Tensor:  # A loader may use its memory again.
        return x.detach().clone() if isinstance(x, Tensor) else torch.from_numpy(x.copy())

    if isinstance(item, Call):
        return item
    if isinstance(item, Mapping):
        given: Any = (), dict(item)
    else:
        given = tuple(item) if isinstance(item, tuple | list) else (item,), {}
    return Call(number, *pytree.tree_map_only((Tensor, numpy.ndarray), own, given))


def _check_values(call: Call, has_masks: bool) -> None:
    tensors = call.tensors()
    if not tensors:
        call.refuse("it has no tensor. Give a tensor, a tuple of arguments or a dict of keywords")
    if not any(x.numel() for x in tensors):
        call.refuse("it is empty")
    for x in tensors:
        if bool(x.isnan().any()):
            call.refuse("it has a NaN")
        if bool((x.isposinf() if has_masks and not x.is_complex() else x.isinf()).any()):
            call.refuse("it has an infinity")


def _bound(call: Call, prepared: Prepared) -> list[Any]:
    """The arguments that hold no tensor may be left out, as they are constants."""
    signature = prepared.signature

    def bind(call: Call) -> list[Any]:
        given = {*signature.positional[: len(call.args)], *call.kwargs}
        constants = {
            name: structure.builder(tree)([], {})
            for name, tree in signature.trees.items()
            if name not in given and all("tensor" not in x for _, x in structure.leaves_of(tree))
        }
        return signature.bind(call.args, call.kwargs | constants)

    try:
        return bind(call)
    except InputError as error:
        with contextlib.suppress(InputError):
            return bind(call.without_labels())
        call.refuse(str(error))


def _converted(call: Call, given: list[Any], prepared: Prepared) -> list[Tensor]:
    """Floats are rounded to the examples' dtypes, as a loader's are seldom the model's."""
    tensors = []
    for x, example in zip(given, prepared.examples, strict=True):
        name, like = example.name, example.tensor
        if not isinstance(x, Tensor):
            call.refuse(f"'{name}' must be a tensor, not a {type(x).__name__}")
        if x.dim() != like.dim():
            call.refuse(_unlike(name, x, like))
        if x.dtype != like.dtype and not (x.is_floating_point() and like.is_floating_point()):
            call.refuse(f"'{name}' is {x.dtype}, but the example is {like.dtype}")
        tensors.append(x.to(like.dtype))
        if x.dtype != like.dtype and not torch.equal(tensors[-1].isinf(), x.isinf()):
            call.refuse(f"'{name}' overflows {like.dtype}")
    return tensors


def _batched(tensors: Sequence[Tensor], examples: Sequence[Tensor]) -> list[int]:
    """The positions of those whose first axis is like the first matrix's, in both calls."""
    sizes = [(x.shape[:1], y.shape[:1]) for x, y in zip(tensors, examples, strict=True)]
    batch = next((size for size, x in zip(sizes, tensors, strict=True) if x.dim() > 1), None)
    if batch is None or not math.prod((*batch[0], *batch[1])):
        return []
    return [index for index, size in enumerate(sizes) if size == batch]


def _misfit(tensors: Sequence[Tensor], prepared: Prepared) -> str:
    pairs = zip(tensors, prepared.examples, strict=True)
    faults = [_unlike(y.name, x, y.tensor) for x, y in pairs if x.shape != y.tensor.shape]
    return f"{'; '.join(faults)}. The engine would not take such sizes"


def _unlike(name: str, x: Tensor, example: Tensor) -> str:
    return f"'{name}' has shape {list(x.shape)}, and the example {list(example.shape)}"
