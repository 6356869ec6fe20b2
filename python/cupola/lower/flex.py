"""Spells `flex_attention` out in ATen ops, which the core recognises as one attention."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from cupola.lower.registry import aten


@contextmanager
def spelled_out(module: fx.GraphModule) -> Iterator[None]:
    """Meanwhile a trace of the module sees the ops of each of its calls."""
    nodes = (x for x in module.graph.nodes if x.op == "call_function")
    calls = {x: (x.target, x.args) for x in nodes if str(x.target) == "flex_attention"}
    for node, (_, args) in calls.items():
        # Only a higher-order op may have graphs among its arguments.
        given: Any = args
        query, key, value, score_mod, block_mask, scale, _, *buffers = given
        graphs = (module.get_submodule(x.target) for x in (score_mod, block_mask[-1]))
        node.target, node.args = _with_graphs(*graphs), (query, key, value, scale, *buffers)
    try:
        yield
    finally:
        for node, call in calls.items():
            node.target, node.args = call


def _with_graphs(score_mod: Any, mask_mod: Any) -> Callable[..., tuple[Tensor, ...]]:
    def flex_attention(*arguments: Any) -> tuple[Tensor, ...]:
        return _flex_attention(score_mod, mask_mod, *arguments)

    return flex_attention


def _flex_attention(
    score_mod: fx.GraphModule,
    mask_mod: fx.GraphModule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """As in eager, a block mask counts only for its function. The statistics are in base 2."""
    shared = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(shared, 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    places = [torch.arange(size, device=query.device) for size in scores.shape]
    shown = _everywhere(mask_mod, 0, mask_buffers)(*places)
    scores = torch.where(
        shown, _everywhere(score_mod, 1, score_buffers)(scores, *places), -math.inf
    )
    scores = scores.to(wide)
    peaks = scores.amax(-1, keepdim=True)
    weights = torch.where(peaks == -math.inf, 0, scores.softmax(-1))
    totals = scores.logsumexp(-1)
    return weights.to(query.dtype) @ value, totals / math.log(2), peaks[..., 0] / math.log(2)


def _everywhere(traced: fx.GraphModule, scores: int, buffers: Sequence[Any]) -> Callable[..., Any]:
    """Maps a function of one place, and perhaps of its score, over all four axes."""
    graph = copy.deepcopy(traced.graph)
    # It was traced on narrower types than eager calls it with.
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)

    def at_place(*place: Tensor) -> Any:
        return fx.Interpreter(traced, graph=graph).run(*place, *buffers)

    function: Callable[..., Any] = at_place
    for axis in reversed(range(4)):
        mapped = (0 if each == axis else None for each in range(4))
        function = torch.vmap(function, (*[0] * scores, *mapped))
    return function
