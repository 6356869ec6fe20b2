#pragma once

// What a quantised model does to its attention weights, between the softmax and the second matmul.

#include "ir/weight_grid.h"

namespace cupola {

struct QuantizedWeights {
  Value probabilities;  ///< Before they are quantised.
  WeightGrid grid;
};

/// Follows `weights` back through a dequantising and a quantising by one literal scale, as models
/// are lowered. Nothing else may read anything on the way.
std::optional<QuantizedWeights> find_quantized_weights(const Graph& graph,
                                                       const std::vector<Values>& users,
                                                       Value weights);

}  // namespace cupola
