#pragma once

// A matmul or a convolution restated, as views, in the terms of the templates.

#include "plan/emitter.h"

namespace cupola::cuda {

/// Whether a node is a product of floats that has an atom. Depthwise layers have no sum worth it.
bool suits_tensor_cores(const Node& node);
/// The same, or of eight-bit integers, for the templates that take those too.
bool suits_any_atom(const Graph& graph, Value anchor);

/// Whether the target has tensor cores for all of a region's matmuls and convolutions.
bool has_atoms(const Problem& problem);

/// Both are [batches, rows or columns, depth]. A convolution's groups are its batches.
struct Factors {
  Value left, right;
};

/// With `repack`, a convolution's image is first copied, with its channels padded to whole chunks.
Factors factors_of(Emitter& emitter, Value anchor, bool repack = false);

/// As in kernels/core/window.cuh.
struct Window {
  int taps = 1, stride = 1, dilation = 1, padding = 0;

  [[nodiscard]] int span() const { return (taps - 1) * dilation + 1; }
  [[nodiscard]] int reach(int outputs) const { return (outputs - 1) * stride + span(); }
  bool operator==(const Window&) const = default;
};
std::string format_as(const Window& window);

/// A product by weights as a convolution in two dimensions. A pointwise one has a single line.
struct Planar {
  Value image = 0;  ///< [images, height, width, channels]
  Value filter;     ///< [columns, taps down, taps along, channels / groups]
  Window down, along;
  int64_t groups;
  Shape result = {};  ///< [images, height, width, columns]

  [[nodiscard]] bool is_pointwise() const { return down == Window{} && along == Window{}; }
  [[nodiscard]] Expr pixels() const { return result[0] * result[1] * result[2]; }
  [[nodiscard]] Expr tiles(int height, int width) const {
    return result[0] * ceil_div(result[1], height) * ceil_div(result[2], width);
  }
};
std::optional<Planar> as_planar(Emitter& emitter, Value anchor);

/// Two pointwise layers, [depth] to [width] to [columns], with an activation between them.
struct Perceptron {
  Planar first, second;
  Value hidden;  ///< What the second reads.
  int depth, width, columns, hidden_ops;
};
std::optional<Perceptron> as_perceptron(Emitter& emitter, const Values& anchors);

/// Packs weights [columns, depth], in whole pairs and steps, as kernels/mma/accumulators.cuh's
/// PackedPair: [columns / 16][step], or the other way round.
Operand pack_pairs(Emitter& emitter, Value right, bool steps_outside);

inline int64_t tiles_over(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

/// The least tile that covers an axis as often as one of `most` does.
inline int balanced(Expr size, int most) {
  if (!size.is_constant()) return most;
  return static_cast<int>(tiles_over(size.value(), tiles_over(size.value(), most)));
}

}  // namespace cupola::cuda
