#pragma once

#include "cuda/jit/parts.h"

namespace cupola::cuda {

/// A norm over the pixels of channels-last images and groups of adjacent channels, with the scalar
/// work around it.
struct GroupedNorm {
  Value input;   ///< [images, pixels, channels], before it is widened.
  DType dtype;   ///< Of that.
  Value normal;  ///< The input, centred and scaled in float32.
  Values outputs;
  Expr images, pixels;
  int channels, group;
  double epsilon;
  int width;             ///< Of the runs that its channels move in.
  bool varies_by_pixel;  ///< Whether the outputs read anything else that does.
  bool may_overwrite;    ///< Whether the outputs could take the input's place.
  /// The input, if the norm computes it and something else reads it too.
  std::optional<Value> stored = {};

  [[nodiscard]] Expr groups() const { return images * (channels / group); }
  [[nodiscard]] Expr bytes() const { return images * pixels * (channels * size_of(dtype)); }
};

/// What the graph's one norm reads, under any reshapes.
std::optional<Value> normed_value(const Graph& graph);

/// The graph's one norm, if it is such a norm, and the `outputs` are scalar work on its result and
/// on what the emitter has in memory.
std::optional<GroupedNorm> find_grouped_norm(const Graph& graph, const Values& outputs,
                                             Emitter& emitter);

}  // namespace cupola::cuda
