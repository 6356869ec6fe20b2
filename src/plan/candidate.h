#pragma once

#include "plan/emitter.h"
#include "plan/planner.h"

namespace cupola {

/// One way to run a region.
struct Candidate {
  std::string tactic;
  Json config;
  double microseconds = 0;
  bool is_measured = false;  ///< If not, `microseconds` is the cost model's guess.
  double estimate = microseconds;
  int level = 0;    ///< The lowest optimization level that would consider it.
  Json basis = {};  ///< Its proposal's, for the dump. The cache does not keep it.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Candidate, tactic, config, microseconds, is_measured, estimate,
                                   level)

/// Its tactic and config.
std::string format_as(const Candidate& candidate);

inline Problem problem_of(const Region& region, const PlanOptions& options) {
  return {region, options.target, options.usual, options.level > 0 ? options.device : nullptr,
          options.are_weights_cached()};
}

/// What the tactics that take `span` regions at once propose, in the back end's order.
std::vector<Candidate> propose(const Region& region, int span, const PlanOptions& options);

/// The same for the tactics that bridge a region, given the rankings on either side of it.
std::vector<Candidate> propose_bridges(const Region& region, int span,
                                       const std::vector<Candidate>& before,
                                       const std::vector<Candidate>& after,
                                       const PlanOptions& options);

/// The proposal that is surest to be right, however slow.
Candidate plainest(const Region& region, const PlanOptions& options);

const Tactic& tactic_of(const Candidate& candidate, const PlanOptions& options);

Fragment build(const Region& region, const Candidate& candidate, const PlanOptions& options);

}  // namespace cupola
