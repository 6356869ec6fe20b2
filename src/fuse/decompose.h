#pragma once

#include "ir/graph.h"

namespace cupola {

/// Spells out softmax and the norms as reductions and scalar ops, in float32 at least.
Graph decompose(const Graph& graph);

}  // namespace cupola
