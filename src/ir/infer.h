#pragma once

#include "ir/graph.h"

namespace cupola {

/// The type of a node's result. Throws if its operands or attributes do not fit its op.
Type infer(const Graph& graph, const Node& node);

}  // namespace cupola
