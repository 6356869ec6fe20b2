"""Runs a traced program in PyTorch, an op at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from cupola.base.random_state import same_random_state
from cupola.base.torch_private import no_autocast
from cupola.build.build import Prepared
from cupola.capture.effects import draws


def replay(
    prepared: Prepared,
    watch: Callable[[fx.Node, Any], None],
    inputs: Sequence[torch.Tensor] | None = None,
    edit: Callable[[fx.Node, Any], Any] = lambda node, args: args,
) -> None:
    """Shows `watch` each node of the body with its value on `inputs`, by default the examples.

    A node takes what `edit` makes of its arguments.
    """
    traced = prepared.traced
    if inputs is None:
        inputs = [example.tensor for example in prepared.examples]

    class Watched(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            value = super().run_node(n)
            watch(n, value)
            return value

        def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[Any, Any]:
            args, kwargs = super().fetch_args_kwargs_from_env(n)
            return edit(n, args), kwargs

    given: dict[fx.Node, Any] = dict.fromkeys(set(traced.graph.nodes) - set(traced.body))
    given |= {node: traced.tensors[name] for node, name in (traced.weights | traced.state).items()}
    given |= dict(zip(traced.inputs, inputs, strict=True))
    interpreter = Watched(prepared.program.graph_module, graph=traced.graph)
    random_state = same_random_state(prepared.arguments.device, draws(prepared.program))
    with torch.no_grad(), random_state, no_autocast():
        interpreter.run(initial_env=given, enable_io_processing=False)
