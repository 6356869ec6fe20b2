#pragma once

// Ranks the ways to run each region, taken alone.

#include "plan/candidate.h"

namespace cupola {

/// A region, which may stand at many sites.
struct Contest {
  Region region;
  int span = 1;
  /// The winner first. Empty only if `span` > 1 and nothing takes those regions together.
  std::vector<Candidate> ranking = {};
};

/// A challenger must be faster than this share of the incumbent's time to replace it.
constexpr double kNoise = 0.98;

/// Fills in each ranking: from the cache, or by timing, or else by the cost model.
void rank(const std::vector<Contest*>& contests, const PlanOptions& options, Compiler& compiler);

/// All that a timing depends on besides its `subject`.
std::string tuning_key(std::string_view subject, const PlanOptions& options);

}  // namespace cupola
