"""Finds the stretches of a routine that are safe to replay as CUDA graphs, and gain by it."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from cupola import _core
from cupola.base.torch_private import OpOverload, schema_of
from cupola.runtime.interpreter import Interpreter, Routine, Sizes, find, reads_of, results_of
from cupola.runtime.recording import MOST_BYTES, Recorder

_Step = dict[str, Any]

# Besides views and pointwise ops, these launch only kernels that need nothing but their operands.
# Products and transforms are not among them: their libraries keep memory that PyTorch may free.
_SELF_CONTAINED = """
    _to_copy to clone contiguous reshape copy fill cat stack flip roll repeat tril triu pad
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    select_scatter slice_scatter pixel_shuffle pixel_unshuffle im2col col2im
    zeros ones full empty arange scalar_tensor zeros_like ones_like full_like empty_like
    sum nansum mean prod amax amin max min aminmax argmax argmin any all var std var_mean std_mean
    logsumexp linalg_vector_norm cumsum cumprod cummax cummin _cummax_helper logcumsumexp
    sort argsort topk kthvalue searchsorted bucketize
    gather index_select embedding scatter scatter_add scatter_reduce index_add index_reduce
    softmax _softmax log_softmax _log_softmax gelu glu prelu hardswish leaky_relu log_sigmoid
    layer_norm native_layer_norm group_norm native_group_norm rms_norm
    max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d
    upsample_nearest2d upsample_bilinear2d upsample_bicubic2d grid_sampler_2d grid_sampler_3d
"""
_NEVER = (torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output)


def with_graphs(
    routine: Routine,
    interpreter: Interpreter,
    engines: Sequence[_core.Engine],
    runners: Sequence[_core.Runner],
) -> Callable[[Sequence[Any], Sizes], Any]:
    """As `interpreter.prepare`. It takes each such stretch for one more engine."""
    callees, steps = list(interpreter.engines), list[_Step]()
    remaining = list(routine["steps"])
    marked = zip(routine["steps"], _are_safe(routine["steps"], engines), strict=True)
    for is_safe, group in itertools.groupby(marked, lambda pair: pair[1]):
        stretch = [step for step, _ in group]
        del remaining[: len(stretch)]
        made = [name for step in stretch for name in results_of(step)]
        later = {x for step in [*remaining, {"args": routine["outputs"]}] for x in reads_of(step)}
        inputs = list(dict.fromkeys(x for step in stretch for x in reads_of(step) if x not in made))
        outputs = [name for name in made if name in later]
        launches = sum(map(_launches, stretch)) if is_safe else 0
        if launches <= 1 + len(inputs) + len(outputs):
            steps += stretch
            continue
        own = {"inputs": inputs, "steps": stretch, "outputs": [{"value": x} for x in outputs]}
        arguments = [{"sizes": None}, *({"value": name} for name in inputs)]
        steps.append({"engine": len(callees), "args": arguments, "results": outputs})
        callees.append(Recorder(own, interpreter, runners, launches).__call__)
    return replace(interpreter, engines=callees).prepare(routine | {"steps": steps})


def _are_safe(steps: Sequence[_Step], engines: Sequence[_core.Engine]) -> Iterator[bool]:
    safe: set[str] = set()
    for step in steps:
        if "engine" in step:
            is_safe = "shapes" not in step and _is_small_and_pure(engines[step["engine"]])
        elif step["call"] == "getitem":
            is_safe = safe.issuperset(reads_of(step))
        else:
            is_safe = _is_self_contained(find(step["call"]))
        safe.update(results_of(step) if is_safe else ())
        yield is_safe


def _is_small_and_pure(engine: _core.Engine) -> bool:
    needs = json.loads(engine.describe())["memory"]
    return not engine.writes_inputs and needs["activations"] + needs["workspace"] <= MOST_BYTES


def _is_self_contained(op: object) -> bool:
    """A custom op may do anything on the host, so it never is."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    if schema_of(op).is_mutable or any(tag in op.tags for tag in _NEVER):
        return False
    name = schema_of(op).name.removeprefix("aten::")
    return op.is_view or torch.Tag.pointwise in op.tags or name in _SELF_CONTAINED.split()


def _launches(step: _Step) -> bool:
    return "engine" in step or not getattr(find(step["call"]), "is_view", True)
