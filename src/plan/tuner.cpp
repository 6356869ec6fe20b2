#include "plan/tuner.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "base/build_id.h"
#include "base/cache.h"
#include "base/check.h"
#include "base/dump.h"
#include "base/hash.h"
#include "base/parallel.h"

namespace cupola {
namespace {

/// How many of each tactic's proposals a level times. They are taken in the cost model's order,
/// so each level's candidates include the lower level's.
constexpr std::array<int, 6> kTimedByLevel{0, 2, 6, 12, 32, 64};
/// Compiling is most of a build, so up to the default level a search with a small share of the time
/// gets fewer. Each further proposal gains less, so the count is this times the share's square
/// root.
constexpr int kDefaultLevel = 3;
constexpr double kTimedForAll = 52;
/// The cost model is rough, but not by this factor.
constexpr double kHopeless = 6;
constexpr size_t kKept = 12;

/// How many of a tactic's proposals are timed, for its Tactic::compile_cost.
int most_timed(const Search& search, const PlanOptions& options, double compile_cost = 1) {
  const int most = kTimedByLevel.at(options.level);
  const auto earned =
      static_cast<int>(std::lround(kTimedForAll * std::sqrt(search.share / compile_cost)));
  return options.level > kDefaultLevel ? most : std::min(most, std::max(earned, kTimedByLevel[1]));
}

std::vector<Candidate> sorted_within(double limit, std::vector<Candidate> candidates) {
  std::erase_if(candidates, [&](const Candidate& each) { return each.microseconds > limit; });
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  return candidates;
}

std::vector<Candidate> by_estimate(const Search& search, const PlanOptions& options) {
  return sorted_within(search.limit, propose(search.region, search.span, options));
}

/// Each tactic's first proposals in an estimated ranking, less the hopeless ones.
std::vector<Candidate> shortlist(const Search& search, const PlanOptions& options) {
  const std::vector<Candidate>& sorted = search.ranking;
  std::vector<Candidate> kept;
  std::map<std::string, int> taken;
  for (const Candidate& candidate : sorted) {
    if (candidate.microseconds > kHopeless * sorted[0].microseconds) break;
    const int before = taken[candidate.tactic]++;
    if (before >= most_timed(search, options, tactic_of(candidate, options).compile_cost)) continue;
    const auto lowest = std::ranges::upper_bound(kTimedByLevel, before) - kTimedByLevel.begin();
    kept.push_back(candidate);
    if (kept.size() > 1) kept.back().level = static_cast<int>(lowest);
  }
  return kept;
}

/// The incumbent, the runners-up by time, and any later one that would win at a lower level.
std::vector<Candidate> ranking_of(std::vector<Candidate> finishers) {
  if (finishers.empty()) return finishers;
  std::ranges::sort(finishers.begin() + 1, finishers.end(), {}, &Candidate::microseconds);
  std::vector<Candidate> ranking;
  int lowest = finishers[0].level;
  for (Candidate& finisher : finishers) {
    if (ranking.size() >= kKept && finisher.level >= lowest) continue;
    lowest = std::min(lowest, finisher.level);
    ranking.push_back(std::move(finisher));
  }
  return ranking;
}

std::string key_of(const Search& search, const PlanOptions& options) {
  const int copies = copies_to_stay_cold(search.region, options);
  return tuning_key(fmt::format("{} {} {} {} {}", search.span, search.is_bridge, copies,
                                options.are_weights_cached(), search.region),
                    options);
}

bool wants_timings(const PlanOptions& options) {
  return options.backend.is_timed && options.level > 0;
}

/// A ranking serves if it had at least as many candidates.
std::optional<std::vector<Candidate>> cached_ranking(const Search& search,
                                                     const PlanOptions& options) {
  if (!wants_timings(options)) return std::nullopt;
  const std::optional<std::string> text = Cache("timings").find(key_of(search, options));
  if (!text) return std::nullopt;
  const Json cached = Json::parse(*text);
  if (cached.at("most") < most_timed(search, options)) return std::nullopt;
  return cached.at("ranking").get<std::vector<Candidate>>();
}

/// A scatter cannot, as its updates would race wherever made-up indices meet. Nor can a user's
/// kernel be trusted with those. And a result that is partly blank cannot be checked.
bool can_be_timed(const Search& search, const PlanOptions& options) {
  const auto rules_out = [](const Node& node) {
    return node.op == Op::launch || node.op == Op::compact || node.is_blank();
  };
  return wants_timings(options) && options.device && !search.region.anchor(Op::scatter) &&
         std::ranges::none_of(search.region.graph.nodes, rules_out);
}

PlanOptions without_device(PlanOptions options) {
  options.device = nullptr;
  return options;
}

/// Calls `work` with each place in `searches`, on all cores.
void for_each_search(const std::vector<Search*>& searches, const PlanOptions& options,
                     const std::function<void(size_t)>& work) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> done = 0;
  parallel_for(std::ssize(searches), [&](int64_t i) {
    if (std::this_thread::get_id() == caller) {
      options.progress("choosing candidates", done, static_cast<int>(searches.size()));
    }
    work(i);
    ++done;
  });
}

}  // namespace

std::string tuning_key(std::string_view subject, const PlanOptions& options) {
  return fmt::format("{}\n{}\n{}", kBuildId,
                     Json{options.target, options.level, options.usual}.dump(), subject);
}

void estimate(const std::vector<Search*>& searches, const PlanOptions& options) {
  if (!wants_timings(options)) return;
  const PlanOptions offline = without_device(options);
  for_each_search(searches, options, [&](size_t i) {
    Search& search = *searches[i];
    search.ranking = by_estimate(search, offline);
    if (!options.device) search.proposals = search.ranking;
  });
}

void estimate_bridges(Search& search, const Search& before, const Search& after,
                      const PlanOptions& options) {
  search.proposals = search.ranking = sorted_within(
      search.limit,
      propose_bridges(search.region, search.span, before.ranking, after.ranking, options));
}

void prefetch(const std::vector<Search*>& searches, const PlanOptions& options,
              Compiler& compiler) {
  const PlanOptions offline = without_device(options);
  for_each_search(searches, options, [&](size_t i) {
    const Search& search = *searches[i];
    if (!can_be_timed(search, options) || cached_ranking(search, options)) return;
    const Batch batch(search.region, shortlist(search, options), offline);
    compiler.request(batch.sources());
  });
}

Round::Round(const std::vector<Search*>& searches, const PlanOptions& options, Compiler& compiler)
    : options_(options), compiler_(compiler) {
  std::vector<std::optional<Pending>> opened(searches.size());
  for_each_search(searches, options, [&](size_t i) {
    if (std::optional<Pending> pending = open(*searches[i])) opened[i].emplace(std::move(*pending));
  });
  for (std::optional<Pending>& pending : opened) {
    if (pending) pending_.push_back(std::move(*pending));
  }
}

std::optional<Round::Pending> Round::open(Search& search) {
  if (std::optional<std::vector<Candidate>> cached = cached_ranking(search, options_)) {
    search.ranking = std::move(*cached);
    return std::nullopt;
  }
  if (!search.proposals) search.proposals = by_estimate(search, options_);
  search.ranking = *search.proposals;
  if (search.ranking.empty() || !options_.backend.is_timed) return std::nullopt;
  dump(digest(key_of(search, options_)) + ".estimates.json", [&] {
    return Json{{"region", format_as(search.region)}, {"candidates", search.ranking}}.dump(1);
  });
  if (!can_be_timed(search, options_)) return std::nullopt;
  Batch batch(search.region, shortlist(search, options_), options_);
  compiler_.request(batch.sources());
  return Pending{&search, std::move(batch)};
}

void Round::finish() {
  const auto count = static_cast<int>(pending_.size());
  for (int i = count; i-- > 0;) compiler_.hurry(pending_[i].batch.sources());
  for (int i = 0; i < count; ++i) {
    Search& search = *pending_[i].search;
    const auto tick = [&] { options_.progress("timing", i, count); };
    search.ranking = ranking_of(time_batch(pending_[i].batch, options_, compiler_, tick));
    if (!search.ranking.empty()) {
      const Json timed{{"most", most_timed(search, options_)}, {"ranking", search.ranking}};
      Cache("timings").store(key_of(search, options_), timed.dump());
    } else if (search.span == 1) {
      search.ranking = {plainest(search.region, options_)};
    }
  }
  pending_.clear();
}

}  // namespace cupola
