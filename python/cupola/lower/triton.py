"""A user's Triton kernel."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from cupola import _core
from cupola.base.formula import Extent
from cupola.capture.triton_kernels import KERNELS, DynamicSize, Pointer, is_blank
from cupola.lower.builder import Result
from cupola.lower.registry import lowers_named
from cupola.lower.tensor import Tensor

_WARP = 32
_UNBOUNDED = _core.Size.symbol("any", 0, None).range[1]  # type: ignore[union-attr]
_NULL = {"type": "u64", "bits": 0}
_FLOATS: dict[str, Any] = {"fp16": numpy.float16, "fp32": numpy.float32, "fp64": numpy.float64}


@lowers_named("cupola.triton.default")
def launch(
    out: Result,
    memories: Sequence[Tensor],
    numbers: Sequence[Extent],
    key: str,
    writes: Sequence[int],
    _: str,
) -> list[Tensor]:
    builder, kernel = out.builder, KERNELS[key]
    binary = kernel.compile(lambda size: _needs_64_bits(numbers[size.index]))
    about, code = binary.compiled.metadata, binary.compiled.kernel
    grid = [numbers[0] * about.num_ctas, *numbers[1:3]]
    # A tensor with no elements has no memory.
    places = {x: i for i, x in enumerate(i for i, x in enumerate(memories) if 0 not in x.shape)}
    if 0 in grid or places.keys().isdisjoint(writes):
        return [memories[index] for index in writes]

    operands = [memories[index] for index in places]
    written = [places[index] for index in writes if index in places]
    sources: Any = out.node and out.node.args[0]
    blank = [places[x] for x in writes if x in places and is_blank(sources[x])]
    passed = [_argument(value, kind, numbers, places) for value, kind in binary.arguments]
    # Triton adds two pointers: to scratch memory for each block, and to a profiler's.
    if scratch := about.global_scratch_size:
        passed.append(({"type": "pointer", "operand": len(operands)}, 0))
        written.append(len(operands))
        blank.append(len(operands))
        operands.append(builder.literal(0, torch.uint8, [math.prod(grid) * scratch]))
    passed += [(_NULL, 0)] * (1 if scratch else 2)

    name = hashlib.sha256(code).hexdigest()[:32]
    builder.code[name] = code
    description = {
        "entry": about.name,
        "code": name,
        "architecture": kernel.architecture,
        "threads": _WARP * about.num_warps,
        "shared_bytes": about.shared,
        "cluster": about.num_ctas,
        "arguments": [argument for argument, _ in passed],
    }
    done = builder.add(
        "launch",
        operands,
        kernel=json.dumps(description),
        grid=grid,
        values=[value for _, value in passed],
        writes=written,
        blank=blank,
    )
    return [
        builder.add("written", [done], index=places[x]) if x in places else memories[x]
        for x in writes
    ]


def _needs_64_bits(size: Extent) -> bool:
    """A size with no bound takes 32, as nearly every call in eager does. Each call checks that."""
    low, high = (size, size) if isinstance(size, int) else size.range
    return -_UNBOUNDED < low < -(2**31) or 2**31 <= high < _UNBOUNDED


def _argument(
    value: Any, kind: str, numbers: Sequence[Extent], places: dict[int, int]
) -> tuple[dict[str, Any], Extent]:
    """As `src/ir/launch.h` has it, and its entry in the launch's `values`."""
    if isinstance(value, DynamicSize):
        return {"type": kind}, numbers[value.index]
    if not isinstance(value, Pointer):
        return {"type": kind, "bits": _bits(value, kind)}, 0
    if value.memory not in places:
        return _NULL, 0
    offset = numbers[value.offset] * value.dtype.itemsize
    return {"type": "pointer", "operand": places[value.memory]}, offset


def _bits(value: Any, kind: str) -> int:
    if kind == "bf16":  # Triton's launcher truncates too.
        return _bits(value, "fp32") >> 16
    if kind not in _FLOATS:
        return int(value) % 2**64
    with numpy.errstate(over="ignore"):
        return int.from_bytes(_FLOATS[kind](value).tobytes(), "little")
