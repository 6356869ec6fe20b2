#pragma once

// The IR has no op for dequantising, as every toolkit spells it in casts and arithmetic of its own.
// This is how the passes see through those.

#include "ir/builder.h"

namespace cupola {

/// A float value as (stored - zero) * scales + offset. All the parts have the value's shape.
struct Dequantized {
  Value stored;  ///< Of a narrow dtype.
  std::optional<Value> zero = {};
  Values scales = {};
  std::optional<Value> offset = {};

  /// All but `stored`.
  [[nodiscard]] Values parts() const;
};

/// Moves the views on the way onto the parts, and leaves out roundings to 16 bits. Finds no offset.
std::optional<Dequantized> as_dequantized(Builder& b, Value value);
/// The same with an offset, which in anything but weights would be a residual or a bias.
std::optional<Dequantized> as_dequantized_weights(Builder& b, Value value);

/// The reverse. `widen` is `cast` or `unpack`, and the other parts may be compact. Each step is in
/// the dtype of its part, as it was in the model.
Value dequantize(Builder& b, const Dequantized& parts, Op widen, DType dtype);

inline bool is_unpadded_view(const Node& node) {
  return category(node.op) == Category::view && node.op != Op::pad;
}

/// Whether a node makes floats of narrow values.
bool widens(const Graph& graph, const Node& node);

/// Whether a node is a matmul or a convolution of narrow values. That of FP8 has the dtype of one
/// of floats, but cannot take their rewrites.
inline bool multiplies_narrow(const Graph& graph, const Node& node) {
  return (node.op == Op::matmul || node.op == Op::convolution) &&
         is_narrow(graph[node.operands[0]].type.dtype);
}

/// Whether any product of a graph is one of FP8.
bool multiplies_fp8(const Graph& graph);

/// A float in its compute_type(). A cast would round a 16-bit literal.
Value widened(Builder& b, Value part);

/// `value` with size 1 on each axis that it only repeats along. One element is found even behind
/// dynamic sizes that may be 0.
Value compact(Builder& b, Value value);

}  // namespace cupola
