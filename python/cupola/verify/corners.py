"""Calls at the ends of the dynamic ranges, made from the examples."""

import math
from collections.abc import Iterator

import torch
from torch import fx

from cupola.base import formula
from cupola.build.build import Prepared
from cupola.capture.inputs import Arguments
from cupola.capture.origin import op_name

Sizes = dict[str, int]

# How many elements all of a call's ops may give: about a tenth of a second of eager's work.
_MOST_WORK = {"cpu": 2**25, "cuda": 2**33}
# A GPU plan has a second variant from 4 times the usual work, which a call should reach.
_TIMES_USUAL = 5
_UNBOUNDED = 8  # Times the usual size, for a range with no end.
_MOST_ALONE = 3  # Sizes that are also taken to their ends one at a time.
_MOST_STEPS = 128  # Back from an end, to a size that meets the conditions.


def corners(prepared: Prepared) -> Iterator[tuple[str, Arguments]]:
    """Words for each call, and its arguments. An end that costs too much is only approached."""
    usual, ranges = prepared.sizes.usual, prepared.sizes.ranges
    least = {name: low for name, (low, _) in ranges.items()}
    most = {name: high or _UNBOUNDED * usual[name] for name, (_, high) in ranges.items()}
    alone = [least | {name: most[name]} for name in list(ranges)[:_MOST_ALONE]]
    seen = [usual]
    for corner in (least, most, *alone) if ranges else ():
        sizes = _allowed(prepared, _affordable(prepared, corner))
        if sizes not in seen:
            seen.append(sizes)
            yield _call_at(prepared, sizes)


def _affordable(prepared: Prepared, corner: Sizes) -> Sizes:
    usual, device = prepared.sizes.usual, prepared.arguments.device
    most_work, most_elements = float(_MOST_WORK[device.type]), math.inf
    if device.type == "cuda":
        most_work = max(most_work, _TIMES_USUAL * sum(_work(prepared, usual)))
        most_elements = torch.cuda.mem_get_info(device)[0] / 64  # Room for 16 in float32.
    sizes = usual | corner
    while growing := [name for name in corner if sizes[name] > usual[name]]:
        work = list(_work(prepared, _allowed(prepared, sizes)))  # At others, a divisor may be 0.
        if sum(work) <= most_work and max(work, default=0) <= most_elements:
            break
        sizes |= {name: max(usual[name], sizes[name] * 5 // 6) for name in growing}
    return sizes


def _work(prepared: Prepared, sizes: Sizes) -> Iterator[float]:
    """The elements of each input and of each op's result, and the scores of each attention."""

    def shape(node: object) -> list[float]:
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        extents = value.shape if isinstance(value, torch.Tensor) else ()
        known = filter(prepared.sizes.knows, extents)
        return [formula.evaluate(prepared.sizes.formula_of(each), sizes) for each in known]

    for node in (*prepared.traced.inputs, *prepared.traced.body):
        yield math.prod(shape(node))
        if "scaled_dot_product" in op_name(node):
            yield math.prod([*shape(node.args[0])[:-1], *shape(node.args[1])[-2:-1]])


def _allowed(prepared: Prepared, wanted: Sizes) -> Sizes:
    """Moves each size from its usual value as near to `wanted` as the conditions let it."""
    sizes, conditions = dict(prepared.sizes.usual), prepared.sizes.conditions
    if formula.all_hold(conditions, wanted):  # Some can only move together.
        return wanted
    for name, end in wanted.items():
        for size in range(end, sizes[name], 1 if end < sizes[name] else -1)[:_MOST_STEPS]:
            if formula.all_hold(conditions, sizes | {name: size}):
                sizes[name] = size
                break
    return sizes


def _call_at(prepared: Prepared, sizes: Sizes) -> tuple[str, Arguments]:
    shapes = prepared.sizes.domain.shapes_at(sizes)
    tensors = prepared.premises.resized(prepared.examples, shapes, prepared.traced.inputs)
    changed = [(x, y) for x, y in zip(prepared.examples, tensors, strict=True) if y is not x.tensor]
    words = " and ".join(f"'{x.name}' of shape {list(tensor.shape)}" for x, tensor in changed)
    others = {id(example.tensor): tensor for example, tensor in changed}
    arguments = prepared.arguments
    return f"with {words}", arguments.with_tensors(
        [others.get(id(x), x) for x in arguments.tensors]
    )
