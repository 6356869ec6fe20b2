#pragma once

// What `quantize=` does to a graph. The result is spelled as a model that arrives quantised is, so
// the same passes make narrow products of it. The weights' scales are nodes, and follow a refit.

#include "ir/graph.h"

namespace cupola {

/// How the readers of a value see it.
struct Rounding {
  Value value;  ///< A `copy`, which only they read.
  int axis;     ///< Of its channels.
  /// `i8`, `u8` or `e4m3`. None leaves it in floats.
  std::optional<DType> dtype = {};
  /// A float32 scalar. Without it, each call finds a scale for each row.
  std::optional<Value> scale = {};
  /// A float32 vector, which divides the channels and multiplies the weights.
  std::optional<Value> smoothing = {};
  /// If the readers are layers, what their weights become: `i8` or `e4m3`, with a scale for each
  /// channel of the result; or `u8`, which is four bits with a scale and a zero point for each
  /// group.
  std::optional<DType> weights = {};
  int64_t group = 0;
  /// A float32 vector: the mean of each channel, after smoothing. The layers' biases then make up
  /// for what rounding their weights does to it.
  std::optional<Value> mean = {};
  /// Whether the value is itself such weights, which an embedding shares with the layers.
  bool is_table = false;
};

Graph fake_quantize(const Graph& graph, const std::vector<Rounding>& roundings);

}  // namespace cupola
