#pragma once

// Tiles that suit a small call are several times too slow for a large one. So if the usual sizes
// leave the GPU half empty and the ranges reach far beyond them, a plan gets a second variant.

#include "plan/planner.h"

namespace cupola {

struct LargerSizes {
  std::map<std::string, Range> usual_guard;  ///< The sizes that the first variant keeps.
  Bindings tuned_at;
};

std::optional<LargerSizes> larger_sizes(const Graph& graph, const Bindings& usual);

/// Appends the variants of another plan for the same graph. Weights that are packed alike are
/// shared.
void add_variants(Planned& planned, Planned other);

}  // namespace cupola
