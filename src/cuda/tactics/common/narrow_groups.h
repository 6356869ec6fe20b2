#pragma once

#include "ir/graph.h"

namespace cupola::cuda {

/// Whether a convolution's groups have so few channels that tensor cores gain little or nothing
/// over plain multiply-adds.
inline bool has_narrow_groups(const Graph& graph, const Node& convolution) {
  constexpr int64_t kMostWeights = 64, kMostOutputs = 3;  // For one tap of one group.
  const Shape& filter = graph[convolution.operands[1]].type.shape;
  const Expr outputs = filter[0] / convolution.integer("groups");
  return (outputs * filter.back()).range().max <= kMostWeights ||
         outputs.range().max <= kMostOutputs;
}

}  // namespace cupola::cuda
