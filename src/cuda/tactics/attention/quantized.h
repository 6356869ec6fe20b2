#pragma once

// Queries, keys and values that are dequantised from eight-bit integers. The mma form reads those.
// The others read queries and keys as whole numbers, which any float holds, so that all forms have
// the same exact scores.

#include "cuda/jit/functor.h"

namespace cupola::cuda {

struct QuantizedHeads {
  Values stored = {};
  Ints zeros = {};
  /// Of the products of the integers, and of the values: what is known now,
  double score_scale, value_scale = 1;
  /// and the other factors of each, as f32[1 or heads, 2].
  std::optional<Value> head_scales = {};
  /// Whether the heads of a group differ in those.
  bool varies_in_group = false;

  /// None unless the zero points are literals, and each scale is the same throughout a head.
  static std::optional<QuantizedHeads> of(Builder& b, const Node& attention);

  /// The attention with its scores, but for `head_scales`, in terms of the integers.
  [[nodiscard]] Node in_bytes(Node attention) const;
  [[nodiscard]] Node in_whole_numbers(Builder& b, Node attention) const;

  /// The atom for the scores, and what else kernels/attention/quantized.cuh needs.
  [[nodiscard]] Atom atom(const Graph& graph) const;
  [[nodiscard]] std::vector<Constant> constants(const Graph& graph) const;
};

}  // namespace cupola::cuda
