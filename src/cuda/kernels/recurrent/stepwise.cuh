#pragma once

// The cells of one step, between two of a library's products. A thread takes a run of units.

#include "recurrent/layer.cuh"

namespace recurrent {

/// `recalled` is the product of `hidden` and the weights, and both are [directions, batch, ...].
/// `kept` lies as one initial state does. Step -1 fills it and `hidden`.
template <class Config, class T = typename Config::Element>
CUPOLA_DEVICE void run_step(const Layer<Config>& layer, T* hidden, const T* recalled, Wide<T>* kept,
                            i64 step) {
  using F = Wide<T>;
  constexpr int kRun = Config::kRun, kPitch = Config::kPitch, kGates = Config::kGates;
  const i64 at = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * kRun;
  const i64 row = at / kPitch / Config::kDirections;
  const int unit = at % kPitch, direction = at / kPitch % Config::kDirections;
  const i64 line = direction * layer.batch + row;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= layer.batch) return;

  F outputs[kRun], states[kRun];
  if (step < 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      outputs[i] = widen(layer.initial[at + i]);
      states[i] = widen(layer.initial[layer.position(layer.kKept, 0, 0) + at + i]);
    }
  } else {
    const i64 time = layer.time_of(step, direction);
    const Run<F, kRun> before = load_run<kRun>(kept + at);
    F given[kRun][kGates], sums[kRun][kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const int column = gate * kPitch + unit;
      const auto x = load_run<kRun>(layer.given_at(time, row, direction) + column);
      const auto h = load_run<kRun>(recalled + line * kGates * kPitch + column);
      const auto bias = load_run<kRun>(layer.bias + direction * kGates * kPitch + column);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        given[i][gate] = widen(x.at[i]);
        sums[i][gate] = widen(h.at[i]) + widen(bias.at[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      states[i] = before.at[i];
      outputs[i] = unit + i < Config::kWidth ? advance<Config>(given[i], sums[i], states[i]) : 0;
    }
    store_run<kRun>(layer.result + layer.position(time, 0, 0) + at, outputs);
  }
  store_run<kRun>(hidden + line * kPitch + unit, outputs);
  if (kGates > 1) store_run<kRun>(kept + at, states);
  if (Config::kCell == Cell::lstm && step == layer.steps - 1) {
    store_run<kRun>(layer.result + layer.position(layer.steps, 0, 0) + at, states);
  }
}

}  // namespace recurrent
