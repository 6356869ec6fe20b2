#include "plan/planner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <set>

#include "base/cache.h"
#include "base/check.h"
#include "base/dump.h"
#include "plan/link.h"
#include "plan/trial.h"
#include "plan/tuner.h"

namespace cupola {
namespace {

/// Alone, a candidate this much slower than the winner may still win among its neighbours.
constexpr double kCloseCall = 1.25;
/// How long each level may spend on timing the whole graph.
constexpr std::array<int, 6> kSettlingSeconds{0, 0, 0, 4, 20, 90};

/// Which place in its ranking each contest's choice has.
using Picks = std::vector<size_t>;

class Planner {
 public:
  Planner(const Graph& graph, const HostTensors& weights, const PlanOptions& options)
      : partition_(graph), weights_(weights), options_(options), compiler_(options) {}

  Planned run() {
    open_contests();
    rank(contests_, options_, compiler_);
    choose_cover();
    const Fragment whole = link(settle_close_calls());
    return {whole.plan, compiler_.binaries(whole)};
  }

 private:
  struct Entry {
    Site site;
    int first;
    size_t contest;
  };

  /// One for each distinct region, and for each distinct run of them that a tactic could take.
  void open_contests() {
    std::set<int> spans;
    for (const Tactic& tactic : options_.backend.tactics) spans.insert(tactic.span);
    std::map<std::string, size_t> known;
    for (int first = 0; first < partition_.size(); ++first) {
      for (int span : spans) {
        if (first + span > partition_.size()) break;
        Site site = partition_.site(first, span);
        // One kernel cannot both read a tensor's neighbourhoods and overwrite it.
        if (span > 1 && partition_.is_in_place(site)) continue;
        const auto [entry, is_new] = known.try_emplace(format_as(site.region), contests_.size());
        if (is_new) contests_.push_back({site.region, span});
        entries_.push_back({std::move(site), first, entry->second});
      }
    }
  }

  /// Keeps the entries that cover every region once in the least time: a shortest path.
  void choose_cover() {
    std::vector<double> time_to(partition_.size() + 1, INFINITY);
    std::vector<const Entry*> last(time_to.size());
    time_to[0] = 0;
    for (const Entry& entry : entries_) {
      const Contest& contest = contests_[entry.contest];
      if (contest.ranking.empty()) continue;
      const double time = time_to[entry.first] + contest.ranking[0].microseconds;
      if (const int end = entry.first + contest.span; time < time_to[end]) {
        time_to[end] = time;
        last[end] = &entry;
      }
    }
    std::vector<Entry> cover;
    for (int end = partition_.size(); end > 0; end = cover.back().first) {
      require(last[end] != nullptr, "no tactic takes region {}", end - 1);
      cover.push_back(*last[end]);
    }
    entries_.assign(cover.rbegin(), cover.rend());
  }

  Fragment link(const Picks& picks) {
    Linker linker(partition_, options_.target, options_.usual);
    for (const auto& [site, first, contest] : entries_) {
      const Candidate& chosen = contests_[contest].ranking[picks[contest]];
      const std::pair key(contest, picks[contest]);
      if (!fragments_.contains(key)) fragments_[key] = build(site.region, chosen, options_);
      linker.add(site, fragments_[key], chosen.tactic,
                 chosen.is_measured ? chosen.microseconds : 0);
    }
    return std::move(linker).finish();
  }

  /// The runners-up worth a try, as (contest, place): by place, then by what is at stake.
  [[nodiscard]] std::vector<std::pair<size_t, size_t>> close_calls() const {
    std::map<size_t, double> stakes;
    for (const Entry& entry : entries_) {
      stakes[entry.contest] += contests_[entry.contest].ranking[0].microseconds;
    }
    std::vector<std::pair<size_t, size_t>> calls;
    for (const auto& [contest, stake] : stakes) {
      const std::vector<Candidate>& ranking = contests_[contest].ranking;
      for (size_t place = 1; place < ranking.size() && ranking[place].is_measured; ++place) {
        if (ranking[place].microseconds > kCloseCall * ranking[0].microseconds) break;
        calls.emplace_back(contest, place);
      }
    }
    std::ranges::stable_sort(
        calls, {}, [&](const auto& call) { return std::pair(call.second, -stakes[call.first]); });
    return calls;
  }

  /// Kernels overlap their neighbours and share the cache with them, which timing alone misses.
  Picks settle_close_calls() {
    const auto calls = close_calls();
    if (calls.empty() || kSettlingSeconds.at(options_.level) == 0) return Picks(contests_.size());

    Json rankings = Json::array();
    for (const Contest& contest : contests_) rankings.push_back(contest.ranking);
    const std::string key = tuning_key(format_as(partition_.graph()) + rankings.dump(), options_);
    const Cache cache("plans");
    if (const auto cached = cache.find(key)) return Json::parse(*cached);
    if (!options_.device) return Picks(contests_.size());
    const Picks picks = try_in_turn(calls);
    cache.store(key, Json(picks).dump());
    return picks;
  }

  Picks try_in_turn(const std::vector<std::pair<size_t, size_t>>& calls) {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::seconds(kSettlingSeconds.at(options_.level));
    Device& device = *options_.device;
    Picks picks(contests_.size());
    const Plan signature = link(picks).plan;
    Trial trial(device, signature, std::vector(signature.inputs.size(), 1.));

    std::map<std::string, Memory> uploaded;
    const auto on_device = [&](const std::string& name) -> std::string_view {
      const std::string_view bytes = weights_.at(name).bytes.view;
      if (!uploaded.contains(name)) {
        uploaded[name] = device.allocate(std::ssize(bytes));
        device.copy(uploaded[name].get(), bytes.data(), std::ssize(bytes));
      }
      return {reinterpret_cast<const char*>(uploaded[name].get()), bytes.size()};
    };
    const auto load = [&](const Picks& chosen) {
      const Fragment whole = link(chosen);
      return std::make_unique<Executable>(whole.plan, compiler_.binaries(whole), device, on_device);
    };

    try {
      std::unique_ptr<Executable> incumbent = load(picks);
      double best = trial.time(*incumbent, INFINITY);
      for (int i = 0; i < std::ssize(calls) && Clock::now() < deadline; ++i) {
        options_.progress("timing the whole graph", i, static_cast<int>(calls.size()));
        Picks changed = picks;
        changed[calls[i].first] = calls[i].second;
        std::unique_ptr<Executable> challenger = load(changed);
        // Clocks drift, so a seeming win must hold up with the two timed side by side.
        const double margin = std::max(0.002 * best, 0.1);
        if (trial.time(*challenger, best) > best - margin) continue;
        best = trial.time(*incumbent, best);
        const double time = trial.time(*challenger, best);
        if (time > best - margin) continue;
        best = time;
        picks = changed;
        incumbent = std::move(challenger);
      }
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
      // This holds the weights three times over. With no room for that, the picks so far stand,
      // and any other failure will come again when the engine loads.
    }
    return picks;
  }

  const Partition partition_;
  const HostTensors& weights_;
  const PlanOptions& options_;
  Compiler compiler_;
  std::vector<Contest> contests_;
  std::vector<Entry> entries_;
  std::map<std::pair<size_t, size_t>, Fragment> fragments_;
};

}  // namespace

Planned make_plan(const Graph& graph, const HostTensors& weights, const PlanOptions& options) {
  return Planner(graph, weights, options).run();
}

}  // namespace cupola
