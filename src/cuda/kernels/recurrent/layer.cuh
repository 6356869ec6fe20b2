#pragma once

// A recurrent layer's tensors, and its cell. Its Config has:
//
//   Element, kCell, kGates, kDirections
//   kWidth      the hidden units
//   kPitch      the same in whole chunks, to which all tensors are padded with zeros
//   kIsCoarse   whether the states are rounded to 16 bits or TF32, so that exp may be approximate

#include "core/approximate.cuh"
#include "core/copy.cuh"
#include "core/pdl.cuh"

namespace recurrent {

enum class Cell { lstm, gru, rnn_tanh, rnn_relu };

template <class Config>
struct Layer {
  using T = typename Config::Element;
  static constexpr int kPitch = Config::kPitch, kDirections = Config::kDirections;
  /// Which of the initial states a cell keeps for itself: an LSTM's memory, or else its output.
  static constexpr int kKept = Config::kCell == Cell::lstm ? 1 : 0;

  const T* given;    ///< [steps, batch, directions, gates * pitch], by the strides below
  const T* weights;  ///< [directions, gates, pitch, pitch]
  const T* bias;     ///< [directions, gates, pitch]
  const T* initial;  ///< [states, batch, directions, pitch]
  T* result;         ///< [steps, batch, directions, pitch], and then an LSTM's last memory
  i64 steps, batch, time_stride, row_stride, direction_stride;

  CUPOLA_DEVICE i64 time_of(i64 step, int direction) const {
    return direction == 0 ? step : steps - 1 - step;
  }
  CUPOLA_DEVICE const T* given_at(i64 time, i64 row, int direction) const {
    return given + time * time_stride + row * row_stride + direction * direction_stride;
  }
  /// In `initial` or `result`.
  CUPOLA_DEVICE i64 position(i64 first, i64 row, int direction) const {
    return ((first * batch + row) * kDirections + direction) * kPitch;
  }
};

template <class Config, class F>
CUPOLA_DEVICE F sigmoid(F x) {
  if constexpr (Config::kIsCoarse) {
    return approximate_reciprocal(1 + approximate_exp2(-1.44269504f * x));
  } else {
    return 1 / (1 + exp(-x));
  }
}

/// One unit's output, from the input's share of its gates and the hidden state's.
template <class Config, class F>
CUPOLA_DEVICE F advance(const F* given, const F* recalled, F& kept) {
  const auto sum = [&](int gate) { return given[gate] + recalled[gate]; };
  if constexpr (Config::kCell == Cell::lstm) {
    kept = sigmoid<Config>(sum(1)) * kept + sigmoid<Config>(sum(0)) * tanh(sum(2));
    return sigmoid<Config>(sum(3)) * tanh(kept);
  } else if constexpr (Config::kCell == Cell::gru) {
    const F update = tanh(given[2] + sigmoid<Config>(sum(0)) * recalled[2]);
    return kept = update + sigmoid<Config>(sum(1)) * (kept - update);
  } else if constexpr (Config::kCell == Cell::rnn_tanh) {
    return tanh(sum(0));
  } else {
    return sum(0) < 0 ? F(0) : sum(0);
  }
}

}  // namespace recurrent
