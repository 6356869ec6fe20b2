#pragma once

#include "ir/graph.h"

namespace cupola {

/// Leaves only what kernels can be made of. Softmax and the norms become reductions and scalar ops,
/// in float32 at least, a long concat becomes a tree, and an overwrite becomes its value.
Graph decompose(const Graph& graph);

}  // namespace cupola
