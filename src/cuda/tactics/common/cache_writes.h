#pragma once

#include "ir/graph.h"

namespace cupola::cuda {

/// Whether `value` is a scatter that writes a step's keys or values into a cache, or one like it:
/// it only replaces elements of one of the region's inputs, no two of its updates can meet, and
/// nothing in the region reads the result. Any kernel can then do it, and be timed on any indices.
bool is_cache_write(const Graph& region, Value value);

}  // namespace cupola::cuda
