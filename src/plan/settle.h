#pragma once

// The second step of tuning. Kernels overlap their neighbours and share the cache with them, which
// timing them alone misses, so close calls are tried in the whole graph.

#include "plan/tuner.h"

namespace cupola {

/// A contest's choice: a place in its ranking, and when that kernel lets the next one start.
struct Pick {
  size_t place = 0;
  int trigger = 0;

  auto operator<=>(const Pick&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Pick, place, trigger)
using Picks = std::vector<Pick>;

struct WholeGraph {
  std::span<const Contest> contests;
  std::vector<int> sites;  ///< How many each contest has in the plan.
  std::string text;        ///< Names it in the cache.
  const HostTensors& weights;
  std::function<Fragment(const Picks&)> link;
};

/// From the cache, or by timing, or else each contest's winner.
Picks settle(const WholeGraph& whole, const PlanOptions& options, Compiler& compiler);

}  // namespace cupola
