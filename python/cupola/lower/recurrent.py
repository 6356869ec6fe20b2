"""LSTM, GRU and plain recurrent layers, and their cells.

The input's share of the gates is one product for all steps. The steps are then one `recurrence`,
for both directions at once. States are [direction, batch, features].
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from cupola.base.formula import greatest
from cupola.errors import UnsupportedError
from cupola.lower.builder import Result
from cupola.lower.matmul import contract
from cupola.lower.registry import aten, lowers
from cupola.lower.tensor import Tensor, concat, require_one_dtype, stack

# From the input's share of the gates, the hidden state's share and the states, the next states.
Cell: TypeAlias = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]

# So few steps gain nothing by a loop, and are unrolled.
_FEW_STEPS = 2
# A length that depends on data is unrolled too, up to its bound. Past this, it is refused.
_MOST_COUNTED_STEPS = 128
# A shallower product gains nothing by TF32, and eager's may keep its digits.
_LEAST_TF32_DEPTH = 32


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


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}


@dataclass(frozen=True)
class _Layer:
    """Its tensors have an axis of directions first."""

    cell: str
    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None

    def __call__(
        self, x: Tensor, states: list[Tensor], batch_first: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs as [time, batch, features], and the last states."""
        directions, columns, features = self.input_weight.shape
        given = self._product(x, self.input_weight.reshape([directions * columns, features]))
        if self.input_bias is not None:
            given = given + self.input_bias.flatten()
        given = given.split_axis(-1, directions, columns)
        given = given.transpose(0, 1) if batch_first else given

        steps = given.shape[0]
        is_unrolled = x.builder.is_counted(steps) or greatest(steps) <= _FEW_STEPS
        y, others = (self._unrolled if is_unrolled else self._looped)(given, states)
        last = [y.slice(0, steps - 1, 1).slice(2, 0, 1)]
        if directions == 2:
            last.append(y.slice(0, 0, 1).slice(2, 1, 1))
        hidden = concat(last, 2).squeeze(0).transpose(0, 1)
        return y.reshape([*y.shape[:2], directions * y.shape[3]]), [hidden, *others]

    def _looped(self, given: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The outputs as [time, batch, direction, features], and any other last state."""
        builder, weight = given.builder, self.hidden_weight
        steps, batch, directions, _ = given.shape
        if not isinstance(weight.shape[1], int):
            raise UnsupportedError("a dynamic number of hidden units")
        if self.projection is not None:
            # The loop runs on the states before their projection, which joins the weights. The
            # initial state is projected already, so its share goes to the first step's gates.
            time, direction = (builder.iota(given.shape, axis) for axis in (0, 2))
            share = self._product(states[0], weight).transpose(0, 1)
            given = time.eq(direction * (steps - 1)).where(given + share, given)
            weight = contract(weight.widen(), self.projection.widen().transpose()).to(given.dtype)
            states = [builder.literal(0, given.dtype, states[1].shape), states[1]]
        bias = self.hidden_bias or builder.literal(0, given.dtype, weight.shape[:2])
        initial = stack(states, 0).transpose(1, 2)
        initial = initial.reshape([len(states), batch, directions, weight.shape[2]])
        require_one_dtype(given, weight, bias, initial)
        result = builder.add(
            "recurrence", [given, weight, bias, initial], cell=self.cell, tf32=int(self._tf32)
        )
        y = result.slice(0, 0, steps)
        if self.projection is not None:
            y = y.move_axis(2, 0).reshape([directions, steps * batch, y.shape[3]])
            y = self._product(y, self.projection).split_axis(1, steps, batch).move_axis(0, 2)
        return y, [result.slice(0, steps, 1).squeeze(0).transpose(0, 1) for _ in states[1:]]

    def _unrolled(self, given: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The same, as a product and a pointwise kernel for each step that there may be."""
        steps = given.shape[0]
        if greatest(steps) > _MOST_COUNTED_STEPS:
            raise UnsupportedError(
                f"a number of steps that depends on data and may pass {_MOST_COUNTED_STEPS}"
            )
        given = _second_reversed(given).transpose(1, 2).pad(0, 0, greatest(steps))
        history = []
        for step in range(greatest(steps)):
            recalled = self._product(states[0], self.hidden_weight)
            if self.hidden_bias is not None:
                recalled = recalled + self.hidden_bias.unsqueeze(1)
            states = _CELLS[self.cell](given.slice(0, step, 1).squeeze(0), recalled, states)
            if self.projection is not None:
                states[0] = self._product(states[0], self.projection)
            history.append(states)
        y, *others = (stack(each, 0).slice(0, 0, steps) for each in zip(*history, strict=True))
        last = [each.slice(0, steps - 1, 1).squeeze(0) for each in others]
        return _second_reversed(y.transpose(1, 2)), last

    @property
    def _tf32(self) -> bool:
        weight = self.hidden_weight
        return weight.dtype == torch.float32 and weight.builder.tf32.recurrent

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        depth = weight.shape[-1]
        is_deep = not isinstance(depth, int) or depth >= _LEAST_TF32_DEPTH
        return contract(x, weight, self._tf32 and is_deep)


def _layers(
    cell: str,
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
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    final = []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        weights = [stack(own[index::each], 0) for index in range(each)]
        projection = weights.pop() if each % 2 else None
        layer = replace(_Layer(cell, *weights), projection=projection)
        states = [state.slice(0, first, directions) for state in _as_list(initial)]
        x, states = layer(x, states, batch_first and first == 0)
        final.append(states)
    x = x.transpose(0, 1) if batch_first else x
    return [x, *(concat(states, 0) for states in zip(*final, strict=True))]


def _second_reversed(x: Tensor) -> Tensor:
    """Of [time, batch, direction, features]."""
    if x.shape[2] == 1:
        return x
    return concat([x.slice(2, 0, 1), x.slice(2, 1, 1).flip(0)], 2)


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


for _name, _cell in _CELLS.items():
    lowers(getattr(aten, _name).input)(functools.partial(_layers, _name))
    lowers(getattr(aten, f"{_name}_cell").default)(functools.partial(_step, _cell))
