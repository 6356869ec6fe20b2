"""LSTM, GRU and plain recurrent layers, unrolled over time.

The input's share of the gates is one product for all steps. A step is then one product and one
pointwise kernel, for both directions at once: tensors are [direction, batch, features].
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cupola._core import Size
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.matmul import contract
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, concat, stack

# From the input's share of the gates, the hidden state's share and the states, the next states.
Cell: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]

# A dynamic length always takes the steps of the longest. Past this, PyTorch's loop is preferred.
_MOST_DYNAMIC_STEPS = 128


def _lstm(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    admit, forget, update, emit = map(Tensor.__add__, _gates(given, 4), _gates(recalled, 4))
    memory = _sigmoid(forget) * states[1] + _sigmoid(admit) * update.unary("tanh")
    # As one tensor, they are the work of one kernel.
    both = stack([_sigmoid(emit) * memory.unary("tanh"), memory], 0)
    return [both.slice(0, index, 1).squeeze(0) for index in range(2)]


def _gru(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    a, b = _gates(given, 3), _gates(recalled, 3)
    reset, keep = _sigmoid(a[0] + b[0]), _sigmoid(a[1] + b[1])
    update = (a[2] + reset * b[2]).unary("tanh")
    return [update + keep * (states[0] - update)]


def _rnn_tanh(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    return [(given + recalled).unary("tanh")]


def _rnn_relu(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    return [(given + recalled).max(0)]


def _layers(
    cell: Cell,
    out: Result,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """The last layer's outputs, then each state after the last step."""
    if dropout and train and layers > 1:
        raise UnsupportedError("dropout in training mode: call model.eval() first")
    x = x.transpose(0, 1) if batch_first else x
    if isinstance(x.shape[0], Size) and x.shape[0].range[1] > _MOST_DYNAMIC_STEPS:
        raise UnsupportedError(f"a dynamic number of steps that may pass {_MOST_DYNAMIC_STEPS}")
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    final = []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        weights = [stack(own[index::each], 0) for index in range(each)]
        states = [state.slice(0, first, directions) for state in _as_list(initial)]
        x, states = _layer(cell, x, states, weights, has_biases)
        final.append(states)
    x = x.transpose(0, 1) if batch_first else x
    return [x, *(concat(states, 0) for states in zip(*final, strict=True))]


def _layer(
    cell: Cell, x: Tensor, states: list[Tensor], weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    """`weights` have an axis of directions. An LSTM's projection, if it has one, is the last."""
    steps, batch, _ = x.shape
    most = steps.range[1] if isinstance(steps, Size) else steps
    directions, width, features = weights[0].shape
    from_input = contract(x, weights[0].reshape([directions * width, features]))
    if has_biases:
        from_input = from_input + weights[2].reshape([directions * width])
    from_input = from_input.reshape([steps, batch, directions, width]).transpose(1, 2)
    if directions == 2:
        from_input = concat([from_input.slice(1, 0, 1), from_input.slice(1, 1, 1).flip(0)], 1)

    from_input = from_input.pad(0, 0, most)

    history = []
    for step in range(most):
        recalled = contract(states[0], weights[1])
        if has_biases:
            recalled = recalled + weights[3].unsqueeze(1)
        states = cell(from_input.slice(0, step, 1).squeeze(0), recalled, states)
        if len(weights) % 2:
            states[0] = contract(states[0], weights[-1])
        history.append(states)
    y, *others = (stack(each, 0).slice(0, 0, steps) for each in zip(*history, strict=True))
    if isinstance(steps, Size):
        states = [each.slice(0, steps - 1, 1).squeeze(0) for each in (y, *others)]
    if directions == 2:
        y = concat([y.slice(1, 0, 1), y.slice(1, 1, 1).flip(0)], -1)
    return y.squeeze(1), states


def _step(
    cell: Cell,
    out: Result,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> Tensor | list[Tensor]:
    states = _as_list(initial)
    given, recalled = contract(x, input_weight), contract(states[0], hidden_weight)
    given = given if input_bias is None else given + input_bias
    recalled = recalled if hidden_bias is None else recalled + hidden_bias
    states = cell(given, recalled, states)
    return states[0] if isinstance(initial, Tensor) else states


def _as_list(states: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [states] if isinstance(states, Tensor) else list(states)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [x.slice(-1, width * index, width) for index in range(count)]


def _sigmoid(x: Tensor) -> Tensor:
    return x.unary("sigmoid")


for _name, _cell in {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _rnn_tanh,
    "rnn_relu": _rnn_relu,
}.items():
    lowers(getattr(aten, _name).input)(functools.partial(_layers, _cell))
    lowers(getattr(aten, f"{_name}_cell").default)(functools.partial(_step, _cell))
