#pragma once

#include "ir/graph.h"

namespace cupola {

/// Makes two reductions of one that has few, long rows: first of parts of each row, then of the
/// parts. A kernel gives a row to one block of threads, so it would leave most of the chip idle.
Graph split_reductions(const Graph& graph);

}  // namespace cupola
