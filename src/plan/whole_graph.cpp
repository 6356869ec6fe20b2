#include "plan/whole_graph.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/cache.h"
#include "base/check.h"
#include "base/dump.h"

namespace cupola {
namespace {

using Clock = std::chrono::steady_clock;

/// Alone, a candidate this much slower than the winner may still win among its neighbours.
constexpr double kCloseCall = 1.35;
/// The same, for a way to group regions.
constexpr double kCloseGrouping = 1.2;
/// A kernel that takes longer than this gains too little by when the next one starts.
constexpr double kLongestOverlapped = 30;
/// The last champion meets this many earlier ones again, each at least this much slower than the
/// next.
constexpr int kFormerChampions = 4;
constexpr double kApart = 1.007;
/// A change that loses by less than this share of the whole may only have been unlucky.
constexpr double kDoubt = 0.002;
/// How long each level may spend on changes.
constexpr std::array<int, 6> kSeconds{0, 0, 0, 4, 20, 90};

/// The winners among the candidates that `level` times, or for level 0 the lowest estimates.
Picks winners(const WholeGraph& whole, int level) {
  Picks picks;
  for (const Search& search : whole.searches) {
    Pick& pick = picks.emplace_back();
    if (search.ranking.empty()) continue;
    const auto winner = std::ranges::min_element(
        search.ranking, {}, [&](const Candidate& each) { return std::max(each.level, level); });
    pick.place = winner - search.ranking.begin();
    pick.cost = level == 0 ? winner->estimate : winner->microseconds;
  }
  return picks;
}

/// Picks that give the same outline make the same plan.
using Outline = std::vector<std::tuple<int, size_t, int>>;

Outline outline(const WholeGraph& whole, const Picks& picks) {
  Outline used;
  for (int sites : whole.sites(picks)) {
    const Pick pick = sites > 0 ? picks[used.size()] : Pick();
    used.emplace_back(sites, pick.place, pick.trigger);
  }
  return used;
}

/// The lower levels' winners, where they make other plans than `own` does.
std::vector<Picks> list_rivals(const WholeGraph& whole, const Picks& own, int level) {
  std::vector<Picks> rivals;
  std::vector<Outline> known{outline(whole, own)};
  while (level-- > 0) {
    Picks picks = winners(whole, level);
    Outline plan = outline(whole, picks);
    if (std::ranges::find(known, plan) != known.end()) continue;
    known.push_back(std::move(plan));
    rivals.push_back(std::move(picks));
  }
  return rivals;
}

/// One thing to try for a search: another place in its ranking, another trigger, or both. With
/// neither, it is to be grouped otherwise.
struct Change {
  size_t search;
  std::optional<int> place = {}, trigger = {};

  [[nodiscard]] bool is_double() const { return place && trigger; }
};

/// Every search's first alternative comes before any one's second, and the most at stake first.
/// Double changes come last.
std::vector<Change> list_changes(const WholeGraph& whole, const std::vector<int>& sites,
                                 const PlanOptions& options) {
  std::vector<Change> changes;
  const bool has_neighbours = std::reduce(sites.begin(), sites.end()) > 1;
  for (size_t i = 0; i < whole.searches.size() && kSeconds.at(options.level) > 0; ++i) {
    const std::vector<Candidate>& ranking = whole.searches[i].ranking;
    if (!whole.is_open[i] || !ranking[0].is_measured) continue;
    const double best = ranking[0].microseconds;
    int places = 0, triggers = 1;
    for (const Candidate& candidate : ranking) {
      if (candidate.microseconds > kCloseCall * best) break;
      ++places;
      triggers = std::max(triggers, tactic_of(candidate, options).triggers);
    }
    const bool overlaps = options.backend.overlaps(options.target) && best <= kLongestOverlapped;
    if (whole.searches[i].span > 1) changes.push_back({i});
    for (int place = 0; place < places && places > 1; ++place) changes.push_back({i, place});
    for (int trigger = 0; trigger < triggers && overlaps && triggers > 1; ++trigger) {
      changes.push_back({.search = i, .trigger = trigger});
      for (int place = 0; place < places && has_neighbours; ++place)
        changes.push_back({i, place, trigger});
    }
  }
  std::ranges::stable_sort(changes, {}, [&](const Change& change) {
    const double stake =
        whole.searches[change.search].ranking[0].microseconds * sites[change.search];
    return std::tuple(change.is_double(), change.place.value_or(change.trigger.value_or(0)),
                      -stake);
  });
  return changes;
}

/// Keeps each change that makes the whole graph faster, until none does or time is up.
class Descent {
 public:
  Descent(const WholeGraph& whole, const PlanOptions& options, Comparison& comparison, Picks& picks)
      : whole_(whole), options_(options), comparison_(comparison), picks_(picks) {}

  /// What it is timing, or timed last.
  [[nodiscard]] const std::string& subject() const { return subject_; }

  void run(const std::vector<Picks>& rivals, const std::vector<Change>& changes) {
    comparison_.crown(whole_.link(picks_));
    log_ = fmt::format("{:.2f} at first\n", comparison_.microseconds());
    for (const Picks& rival : rivals) {
      options_.progress("timing the whole graph", 0, 100);
      adopt(rival, "a lower level's winners");
    }
    champions_ = {{comparison_.microseconds(), picks_}};
    const auto start = Clock::now();
    const std::chrono::seconds allowed(kSeconds.at(options_.level));
    descend({changes.begin(), std::ranges::find_if(changes, &Change::is_double)}, start, allowed);
    // A runner-up may win only with a trigger of its own.
    descend(changes, start, std::min<Clock::duration>(allowed, Clock::now() - start + allowed / 4));
    recheck();
    const std::chrono::duration<double> spent = Clock::now() - start;
    dump("whole-graph.txt",
         [&] { return fmt::format("{}{} tries in {:.1f} s\n", log_, tries_, spent.count()); });
  }

 private:
  /// A search, and how a plan uses it.
  using Trait = std::pair<size_t, Outline::value_type>;

  void descend(std::span<const Change> changes, Clock::time_point start, Clock::duration allowed) {
    for (size_t i = 0, fruitless = 0; fruitless < changes.size(); ++i, ++fruitless) {
      const auto spent = Clock::now() - start;
      if (spent > allowed) break;
      const Change& change = changes[i % changes.size()];
      const Picks changed = with(change);
      const Outline plan = outline(whole_, changed);
      const Trait trait{change.search, plan[change.search]};
      if (plan == outline(whole_, picks_) || gained_ < retry_at_[trait]) continue;
      options_.progress("timing the whole graph", static_cast<int>(100 * spent / allowed), 100);
      const auto& [place, trigger, cost] = changed[change.search];
      const std::string what = fmt::format(
          "change {} of {}, at {:.2f} s: search {} takes place {}, trigger {}, cost {:.2f}: {}", i,
          changes.size(), std::chrono::duration<double>(spent).count(), change.search, place,
          trigger, cost, whole_.searches[change.search].ranking[place]);
      if (adopt(changed, what)) {
        fruitless = 0;
      } else {
        retry_at_[trait] = gained_ - comparison_.last_lead() - kDoubt * comparison_.microseconds();
      }
    }
  }

  [[nodiscard]] Picks with(const Change& change) const {
    Picks picks = picks_;
    Pick& pick = picks[change.search];
    if (!change.place && !change.trigger) {
      pick.cost *= whole_.sites(picks)[change.search] > 0 ? kCloseGrouping : 1 / kCloseGrouping;
    }
    pick.place = change.place.value_or(pick.place);
    const Candidate& chosen = whole_.searches[change.search].ranking[pick.place];
    if (change.trigger && *change.trigger < tactic_of(chosen, options_).triggers)
      pick.trigger = *change.trigger;
    return picks;
  }

  /// Where a kernel's blocks land can turn on a race with its neighbours, and so on where the
  /// weights lie. A win that does not survive the engine's own layout is given up.
  void recheck() {
    std::vector<Picks> finalists;
    double last = 0;
    for (const auto& [microseconds, picks] : champions_ | std::views::reverse) {
      if (microseconds < kApart * last || std::ssize(finalists) > kFormerChampions) continue;
      finalists.push_back(picks);
      last = microseconds;
    }
    if (finalists.size() == 1) return;
    double best = INFINITY;
    for (const Picks& picks : finalists) {
      options_.progress("timing the whole graph", 100, 100);
      const double microseconds = comparison_.time_as_loaded(whole_.link(picks));
      log_ += fmt::format("{:.2f} as loaded\n", microseconds);
      if (kApart * microseconds >= best) continue;
      best = microseconds;
      picks_ = picks;
    }
  }

  bool adopt(const Picks& picks, std::string_view what) {
    ++tries_;
    subject_ = fmt::format("the whole graph with {}", what);
    if (!comparison_.challenge(whole_.link(picks))) {
      log_ += fmt::format("  {:+.2f} by {}\n", -comparison_.last_lead(), what);
      return false;
    }
    picks_ = picks;
    gained_ += comparison_.last_lead();
    champions_.emplace_back(comparison_.microseconds(), picks);
    log_ += fmt::format("{:.2f} by {}\n", comparison_.microseconds(), what);
    return true;
  }

  const WholeGraph& whole_;
  const PlanOptions& options_;
  Comparison& comparison_;
  Picks& picks_;
  std::vector<std::pair<double, Picks>> champions_;  ///< Each with its time.
  std::string subject_ = "the whole graph", log_;
  int tries_ = 0;
  double gained_ = 0;  ///< By all the changes so far.
  /// A change that lost is worth another try once the rest of the plan has changed by as much as it
  /// lost. This is what `gained_` will be by then.
  std::map<Trait, double> retry_at_;
};

}  // namespace

Picks tune_whole_graph(const WholeGraph& whole, const PlanOptions& options,
                       Comparison& comparison) {
  Picks picks = winners(whole, options.level);
  if (!options.backend.is_timed) return picks;
  const std::vector<Picks> rivals = list_rivals(whole, picks, options.level);
  const std::vector<Change> changes = list_changes(whole, whole.sites(picks), options);
  if (rivals.empty() && changes.empty()) return picks;

  Json rankings = Json::array();
  for (const Search& search : whole.searches) rankings.push_back(search.ranking);
  const std::string key = tuning_key(whole.text + rankings.dump(), options);
  const Cache cache("plans");
  if (const auto cached = cache.find(key)) return Json::parse(*cached);
  if (!options.device) return picks;
  Descent descent(whole, options, comparison, picks);
  try {
    descent.run(rivals, changes);
    cache.store(key, Json(picks).dump());
  } catch (const DeviceError& error) {
    stop_if_ruined(*options.device, descent.subject(), error);
    // This holds the weights up to three times over. With no room for that, the picks so far
    // stand, and any other failure will come again when the engine loads.
  }
  return picks;
}

}  // namespace cupola
