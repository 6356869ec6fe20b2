#include "plan/settle.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "base/cache.h"
#include "base/dump.h"
#include "plan/trial.h"

namespace cupola {
namespace {

using Clock = std::chrono::steady_clock;

/// Alone, a candidate this much slower than the winner may still win among its neighbours.
constexpr double kCloseCall = 1.35;
/// A kernel that takes longer than this gains too little by when the next one starts.
constexpr double kLongestOverlapped = 30;
/// How long each level may spend.
constexpr std::array<int, 6> kSeconds{0, 0, 0, 6, 20, 90};

/// One thing to try for a contest: another place, or another trigger.
struct Change {
  size_t contest;
  std::optional<size_t> place = {};
  std::optional<int> trigger = {};
};

/// Every contest's first alternative comes before any one's second, and the most at stake first.
std::vector<Change> list_changes(const WholeGraph& whole, const PlanOptions& options) {
  std::vector<std::pair<std::pair<double, double>, Change>> sorted;
  for (size_t i = 0; i < whole.contests.size(); ++i) {
    if (whole.sites[i] == 0) continue;
    const std::vector<Candidate>& ranking = whole.contests[i].ranking;
    const double best = ranking[0].microseconds, stake = best * whole.sites[i];
    if (!ranking[0].is_measured) continue;
    for (size_t place = 1; place < ranking.size(); ++place) {
      if (ranking[place].microseconds > kCloseCall * best) break;
      sorted.push_back({{place, -stake}, {.contest = i, .place = place}});
    }
    if (options.target.capability() < 90 || best > kLongestOverlapped) continue;
    for (int trigger = 0; trigger < tactic_of(ranking[0], options).triggers; ++trigger)
      sorted.push_back({{trigger + 0.5, -stake}, {.contest = i, .trigger = trigger}});
  }
  std::ranges::stable_sort(sorted, {}, [](const auto& entry) { return entry.first; });
  std::vector<Change> changes;
  for (const auto& [order, change] : sorted) changes.push_back(change);
  return changes;
}

/// Keeps each change that makes the whole graph faster, until none does or time is up.
class Descent {
 public:
  Descent(const WholeGraph& whole, const PlanOptions& options, Compiler& compiler, Picks& picks)
      : whole_(whole),
        options_(options),
        compiler_(compiler),
        picks_(picks),
        trial_(make_trial()),
        incumbent_(load(picks)),
        best_(trial_.time(*incumbent_, INFINITY)) {}

  void run(const std::vector<Change>& changes) {
    const std::chrono::seconds allowed(kSeconds.at(options_.level));
    const auto start = Clock::now();
    std::string log = fmt::format("{:.2f} at first\n", best_);
    for (size_t i = 0, fruitless = 0; fruitless < changes.size(); ++i, ++fruitless) {
      const auto spent = Clock::now() - start;
      if (spent > allowed) break;
      options_.progress("timing the whole graph", static_cast<int>(100 * spent / allowed), 100);
      const auto& [contest, place, trigger] = changes[i % changes.size()];
      Picks changed = picks_;
      Pick& pick = changed[contest];
      pick = {place.value_or(pick.place), trigger.value_or(pick.trigger)};
      if (changed == picks_ || !adopt(changed)) continue;
      fruitless = 0;
      log += fmt::format("{:.2f} by change {} of {}: contest {} takes place {}, trigger {}\n",
                         best_, i, changes.size(), contest, pick.place, pick.trigger);
    }
    dump("whole-graph.txt", [&] { return log; });
  }

 private:
  Trial make_trial() {
    const Plan signature = whole_.link(picks_).plan;
    return {*options_.device, signature, std::vector(signature.inputs.size(), 1.)};
  }

  std::unique_ptr<Executable> load(const Picks& picks) {
    Device& device = *options_.device;
    const auto on_device = [&](const std::string& name) -> std::string_view {
      const std::string_view bytes = whole_.weights.at(name).bytes.view;
      if (!uploaded_.contains(name)) {
        uploaded_[name] = device.allocate(std::ssize(bytes));
        device.copy(uploaded_[name].get(), bytes.data(), std::ssize(bytes));
      }
      return {reinterpret_cast<const char*>(uploaded_[name].get()), bytes.size()};
    };
    const Fragment linked = whole_.link(picks);
    return std::make_unique<Executable>(linked.plan, compiler_.binaries(linked), device, on_device);
  }

  bool adopt(const Picks& changed) {
    std::unique_ptr<Executable> challenger = load(changed);
    // Clocks drift, so a seeming win must hold up with the two timed side by side.
    const double margin = std::max(0.001 * best_, 0.08);
    if (trial_.time(*challenger, best_) > best_ - margin) return false;
    best_ = trial_.time(*incumbent_, best_);
    const double time = trial_.time(*challenger, best_);
    if (time > best_ - margin) return false;
    best_ = time;
    picks_ = changed;
    incumbent_ = std::move(challenger);
    return true;
  }

  const WholeGraph& whole_;
  const PlanOptions& options_;
  Compiler& compiler_;
  Picks& picks_;
  std::map<std::string, Memory> uploaded_;
  Trial trial_;
  std::unique_ptr<Executable> incumbent_;
  double best_;
};

}  // namespace

Picks settle(const WholeGraph& whole, const PlanOptions& options, Compiler& compiler) {
  Picks picks(whole.contests.size());
  const std::vector<Change> changes = list_changes(whole, options);
  if (changes.empty() || kSeconds.at(options.level) == 0) return picks;

  Json rankings = Json::array();
  for (size_t i = 0; i < picks.size(); ++i)
    rankings.push_back(whole.sites[i] > 0 ? Json(whole.contests[i].ranking) : Json());
  const std::string key = tuning_key(whole.text + rankings.dump(), options);
  const Cache cache("plans");
  if (const auto cached = cache.find(key)) return Json::parse(*cached);
  if (!options.device) return picks;
  try {
    Descent(whole, options, compiler, picks).run(changes);
    cache.store(key, Json(picks).dump());
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // This holds the weights three times over. With no room for that, the picks so far stand,
    // and any other failure will come again when the engine loads.
  }
  return picks;
}

}  // namespace cupola
