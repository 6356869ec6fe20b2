"""Runs a program in PyTorch as a scheme quantises it. src/passes/fake_quantize.cpp is its twin."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from cupola.build.build import Prepared
from cupola.lower.scheme import Choice, Role, Scheme, substituted
from cupola.verify.compare import Referee
from cupola.verify.replay import replay

GREATEST = {"int8": 127, "uint8": 255, "fp8": 448, "int4": 15}
_LEAST_SCALE, _LEAST_HALF_SCALE = 2.0**-100, 2.0**-24


@torch.library.custom_op("cupola::quantize_values", mutates_args=())
def _nearest(x: Tensor, format: str) -> Tensor:
    """It is one op so that the modes of `verify` see where values are quantised."""
    most = GREATEST[format]
    if format == "fp8":
        return x.clamp(-most, most).to(torch.float8_e4m3fn).to(x.dtype)
    return x.round().clamp_(-most - 1 if format == "int8" else 0, most)


def rounded_input(
    x: Tensor, axis: int, format: str | None, scale: Tensor | None, smoothing: Tensor | None
) -> Tensor:
    """In float32, and divided by the smoothing."""
    x, divisor = x.float(), None if smoothing is None else _along(smoothing, x.dim(), axis)
    if format and scale is not None:
        x = x.masked_fill(x.isinf(), torch.nan)
        return _steps(x, scale if divisor is None else divisor * scale, format) * scale
    x = x if divisor is None else x * divisor.reciprocal()
    return _by_peak(x, [axis], format) if format else x


def rounded_weights(w: Tensor, format: str, group: int, smoothing: Tensor | None) -> Tensor:
    """They are upright, and come back multiplied by the smoothing."""
    wide = _smoothed(w, smoothing)
    if format != "int4":
        return _by_peak(wide, range(1, w.dim()), format).to(w.dtype)
    groups, most = torch.unflatten(wide, 1, (-1, group)), GREATEST[format]
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    least = _LEAST_HALF_SCALE if w.dtype == torch.float16 else _LEAST_SCALE
    scale = ((high - low) * (1 / most)).clamp(min=least).to(w.dtype).float()
    zero = (-low * scale.reciprocal()).round().clamp(0, most)
    stored = ((groups * scale.reciprocal()).round() + zero).clamp(0, most)
    return ((stored - zero) * scale).flatten(1).to(w.dtype)


def simulate(prepared: Prepared, scheme: Scheme, inputs: Sequence[Tensor]) -> list[Any]:
    """The leaves of the result, then what the call leaves in the inputs that it writes to, and in
    the state. Neither is changed."""
    traced = prepared.traced
    values: dict[fx.Node, Any] = dict(zip(traced.inputs, inputs, strict=True))
    values |= {node: traced.tensors[name] for node, name in (traced.weights | traced.state).items()}
    changed = [*(x for x in traced.inputs if x in traced.writes), *traced.state]
    leaves = [*traced.results, *(traced.writes.get(node, node) for node in changed)]
    wanted = {leaf for leaf in leaves if isinstance(leaf, fx.Node)}

    shortfalls: dict[fx.Node, Tensor] = {}

    def finish(node: fx.Node, value: Any) -> None:
        if node in shortfalls:
            value.add_(shortfalls.pop(node), alpha=node.kwargs.get("alpha", 1))
        if node in wanted:
            values[node] = value

    replay(prepared, finish, inputs, functools.partial(_quantized_arguments, scheme, shortfalls))
    return [values[leaf] if isinstance(leaf, fx.Node) else leaf for leaf in leaves]


@dataclass(frozen=True)
class SimulatingReferee(Referee):
    """Where eager's results are asked for, it gives those of the `prepared` program's scheme."""

    prepared: Prepared

    def results(
        self,
        module: nn.Module,
        mode_for: Callable[[list[Tensor]], AbstractContextManager[Any]] | None = None,
    ) -> list[Any]:
        if module is not self.eager:
            return super().results(module, mode_for)
        inputs: Any = self.prepared.signature.bind(self.arguments.args, self.arguments.kwargs)
        with ExitStack() as modes:
            if mode_for:
                modes.enter_context(torch.inference_mode())
                modes.enter_context(mode_for([]))
            return simulate(self.prepared, self.prepared.scheme, inputs)


def _quantized_arguments(
    scheme: Scheme, shortfalls: dict[fx.Node, Tensor], node: fx.Node, args: Any
) -> Any:
    """Notes in `shortfalls` what is to be added to a layer's result."""
    for choice in scheme.read_by(node):
        form = choice.layers.get(node)
        args = substituted(
            node, args, choice, functools.partial(_as_read, choice, choice.role_of(node))
        )
        if form:
            index = form.input + 1
            exact = form.upright(args[index])
            w = rounded_weights(exact, choice.weights, choice.group, choice.smoothing)
            if choice.mean is not None:
                terms = (_smoothed(exact, choice.smoothing) - w) * _along(choice.mean, w.dim(), 1)
                shortfalls[node] = _along(terms.flatten(1).sum(1), w.dim(), 1)
            args = (*args[:index], form.restored(w, args[index]), *args[index + 1 :])
    return args


def _as_read(choice: Choice, role: Role, x: Tensor) -> Tensor:
    if role == "table":
        table = rounded_weights(x, choice.weights, choice.group, choice.smoothing)
        return table if choice.smoothing is None else (table / choice.smoothing).to(x.dtype)
    rounded = rounded_input(x, choice.axis, choice.activations, choice.scale, choice.smoothing)
    if role == "residual" and choice.smoothing is not None:
        rounded = rounded * _along(choice.smoothing, x.dim(), choice.axis)
    return rounded.to(x.dtype)


def _smoothed(w: Tensor, smoothing: Tensor | None) -> Tensor:
    return w.float() if smoothing is None else w.float() * _along(smoothing, w.dim(), 1)


def _along(vector: Tensor, rank: int, axis: int) -> Tensor:
    return vector.reshape([-1, *[1] * (rank - 1 - axis % rank)])


def _steps(x: Tensor, step: Tensor, format: str) -> Tensor:
    steps: Tensor = _nearest(x * step.reciprocal(), format)
    return steps


def _by_peak(x: Tensor, axes: Sequence[int], format: str) -> Tensor:
    peak = x.abs().amax(list(axes), keepdim=True)
    scale = (peak * (1 / GREATEST[format])).clamp(min=_LEAST_SCALE)
    return _steps(x, scale, format) * scale
