#include "plan/candidate.h"

#include <algorithm>

#include "base/check.h"
#include "plan/live_matrices.h"

namespace cupola {
namespace {

/// What `ask` gets from each tactic, as candidates.
std::vector<Candidate> collect(const Region& region, int span, const PlanOptions& options,
                               const std::function<std::vector<Proposal>(const Tactic&)>& ask) {
  std::vector<Candidate> candidates;
  for (const Tactic& tactic : options.backend.tactics) {
    if (tactic.may_grow ? span < tactic.span : span != tactic.span) continue;
    for (auto& [config, microseconds, basis] : ask(tactic)) {
      candidates.push_back({std::string(tactic.name), std::move(config), microseconds});
      candidates.back().basis = std::move(basis);
    }
  }
  drop_packers(candidates, region, span > 1, options);
  return candidates;
}

std::vector<Ranked> as_ranked(const std::vector<Candidate>& ranking) {
  std::vector<Ranked> ranked;
  ranked.reserve(ranking.size());
  for (const Candidate& each : ranking)
    ranked.push_back({each.tactic, each.config, each.microseconds});
  return ranked;
}

}  // namespace

std::string format_as(const Candidate& candidate) {
  return fmt::format("the tactic {} with {}", candidate.tactic, candidate.config.dump());
}

std::vector<Candidate> propose(const Region& region, int span, const PlanOptions& options) {
  return collect(region, span, options, [&](const Tactic& tactic) {
    return tactic.propose ? tactic.propose(problem_of(region, options)) : std::vector<Proposal>();
  });
}

std::vector<Candidate> propose_bridges(const Region& region, int span,
                                       const std::vector<Candidate>& before,
                                       const std::vector<Candidate>& after,
                                       const PlanOptions& options) {
  return collect(region, span, options, [&](const Tactic& tactic) {
    if (!tactic.bridge) return std::vector<Proposal>();
    return tactic.bridge(problem_of(region, options), as_ranked(before), as_ranked(after));
  });
}

Candidate plainest(const Region& region, const PlanOptions& options) {
  for (const Tactic& tactic : options.backend.tactics) {
    if (tactic.span != 1) continue;
    const std::vector<Proposal> proposals = tactic.propose(problem_of(region, options));
    if (!proposals.empty()) {
      return {std::string(tactic.name), proposals[0].config, proposals[0].microseconds};
    }
  }
  fail("no tactic takes this {}", region);
}

const Tactic& tactic_of(const Candidate& candidate, const PlanOptions& options) {
  const auto tactic = std::ranges::find(options.backend.tactics, candidate.tactic, &Tactic::name);
  require(tactic != options.backend.tactics.end(), "there is no tactic {}", candidate.tactic);
  return *tactic;
}

Fragment build(const Region& region, const Candidate& candidate, const PlanOptions& options) {
  const Problem problem = problem_of(region, options);
  Emitter emitter(options.backend, problem);
  tactic_of(candidate, options).build(problem, candidate.config, emitter);
  return std::move(emitter).finish();
}

}  // namespace cupola
