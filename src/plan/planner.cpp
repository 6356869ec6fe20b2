#include "plan/planner.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "plan/branches.h"
#include "plan/cover.h"
#include "plan/foreign.h"
#include "plan/link.h"
#include "plan/variants.h"
#include "plan/whole_graph.h"

namespace cupola {
namespace {

/// After a first look, a run stays in the race unless it would lose this share of its own time.
constexpr double kLongestDetour = 0.2;
/// It gets no look if it is estimated at this many times as long as its regions.
constexpr double kHopelessRun = 2;

class Planner {
 public:
  Planner(const Partition& partition, const HostTensors& weights, const PlanOptions& options)
      : partition_(partition), weights_(weights), options_(options), compiler_(options) {}

  Planned run() {
    open_searches(&Planner::entries_from);
    glance_at_runs();
    Round(searches_of(&Entry::is_hopeful), options_, compiler_).finish();
    drop_untaken_runs();
    bridge_regions();
    WholeGraph whole{searches_, std::vector<bool>(searches_.size()), format_as(partition_.graph()),
                     [&](const Picks& picks) { return sites(picks); },
                     [&](const Picks& picks) { return link(picks); }};
    for (const Entry& entry : entries_) {
      if (entry.is_hopeful) whole.is_open[entry.search] = true;
    }
    Comparison comparison(partition_.graph(), weights_, options_, compiler_);
    const Fragment linked =
        with_branches(link(tune_whole_graph(whole, options_, comparison)), options_, comparison);
    return {linked.plan, compiler_.binaries(linked)};
  }

 private:
  struct Entry {
    Site site;
    int first, end;
    size_t search = 0;
    bool is_hopeful = true;

    [[nodiscard]] bool is_run() const { return end > first + 1; }
  };

  /// The region `first`, and each run from there that some tactic could take.
  [[nodiscard]] std::vector<Entry> entries_from(int first) const {
    std::vector<Entry> entries;
    std::vector<Tactic> takers(options_.backend.tactics.begin(), options_.backend.tactics.end());
    std::erase_if(takers, [](const Tactic& tactic) { return tactic.bridge; });
    for (int span = 1; first + span <= partition_.size() && !takers.empty(); ++span) {
      const auto is_offered = [&](const Tactic& tactic) { return tactic.span <= span; };
      if (std::ranges::none_of(takers, is_offered)) continue;
      Site site = partition_.site(first, span);
      std::erase_if(takers, [&](const Tactic& tactic) {
        return is_offered(tactic) &&
               !(tactic.may_grow && tactic.may_grow(problem_of(site.region, options_)));
      });
      // One kernel cannot both read a tensor's neighbourhoods and overwrite it.
      if (span > 1 && partition_.is_in_place(site)) continue;
      entries.push_back({std::move(site), first, first + span});
    }
    return entries;
  }

  /// The runs from `first` that some tactic could bridge.
  [[nodiscard]] std::vector<Entry> bridges_from(int first) const {
    std::set<int> spans;
    for (const Tactic& tactic : options_.backend.tactics) {
      if (tactic.bridge && entry_for(first + 2, first + tactic.span)) spans.insert(tactic.span);
    }
    std::vector<Entry> entries;
    for (int span : spans) {
      Site site = partition_.site(first, span);
      if (!partition_.is_in_place(site)) entries.push_back({std::move(site), first, first + span});
    }
    return entries;
  }

  /// Null if no tactic takes those regions together.
  [[nodiscard]] const Entry* entry_for(int first, int end) const {
    const auto from_there = std::ranges::equal_range(entries_, first, {}, &Entry::first);
    const auto found = std::ranges::find(from_there, end, &Entry::end);
    return found == from_there.end() ? nullptr : &*found;
  }

  /// Adds the entries that `from` gives for each region. There is one search for each distinct
  /// region or run, so that a repeated block is tuned once.
  void open_searches(std::vector<Entry> (Planner::*from)(int first) const) {
    std::vector<std::vector<std::pair<std::string, Entry>>> by_first(partition_.size());
    parallel_for(partition_.size(), [&](int64_t first) {
      for (Entry& entry : (this->*from)(static_cast<int>(first))) {
        std::string text = fmt::format("{} {}", entry.end - entry.first, entry.site.region);
        by_first[first].emplace_back(std::move(text), std::move(entry));
      }
    });
    std::map<std::string, size_t> known;
    for (auto& described : by_first) {
      for (auto& [text, entry] : described) {
        const auto [place, is_new] = known.try_emplace(std::move(text), searches_.size());
        if (is_new) searches_.push_back({entry.site.region, entry.end - entry.first});
        entry.search = place->second;
        entries_.push_back(std::move(entry));
      }
    }
    std::ranges::stable_sort(entries_, {}, &Entry::first);
  }

  std::vector<Search*> searches_of(const std::function<bool(const Entry&)>& wanted) {
    std::set<Search*> chosen;
    for (const Entry& entry : entries_) {
      if (wanted(entry)) chosen.insert(&searches_[entry.search]);
    }
    return {chosen.begin(), chosen.end()};
  }

  /// Gives, for each region, whether some run that is left has it.
  std::vector<bool> drop_untaken_runs() {
    std::erase_if(entries_, [&](const Entry& entry) {
      return entry.is_run() && searches_[entry.search].ranking.empty();
    });
    std::vector<bool> in_run(partition_.size());
    for (const Entry& entry : entries_) {
      if (entry.is_run()) std::fill(in_run.begin() + entry.first, in_run.begin() + entry.end, true);
    }
    return in_run;
  }

  [[nodiscard]] double least_time(size_t search) const {
    const std::vector<Candidate>& ranking = searches_[search].ranking;
    return ranking.empty() ? 0 : ranking[0].microseconds;
  }

  /// By the estimates of their regions taken singly, if those have been made.
  void limit_runs() {
    std::vector<double> before{0};
    for (const Entry& entry : entries_) {
      if (entry.is_run()) continue;
      if (searches_[entry.search].ranking.empty()) return;
      before.push_back(before.back() + std::max(least_time(entry.search), kLaunchMicroseconds));
    }
    for (const Entry& entry : entries_) {
      const double singly = before[entry.end] - before[entry.first];
      if (entry.is_run()) searches_[entry.search].limit = kHopelessRun * singly;
    }
  }

  /// Gives each search its share of the time that the regions take singly. An estimate that no
  /// kernel could reach must not starve its own search.
  void share_out() {
    const auto time_of = [&](const Entry& entry) {
      return std::max(least_time(entry.search), kLaunchMicroseconds / 2);
    };
    double total = 0;
    for (const Entry& entry : entries_) total += entry.is_run() ? 0 : time_of(entry);
    for (Search& search : searches_) search.share = 0;
    for (const Entry& entry : entries_) searches_[entry.search].share += time_of(entry) / total;
  }

  /// Where regions can be grouped in several ways, a few candidates each show which ways deserve
  /// the whole search.
  void glance_at_runs() {
    PlanOptions glance = options_;
    glance.level = std::min(options_.level, 1);
    estimate(searches_of(std::not_fn(&Entry::is_run)), options_);
    limit_runs();
    Round of_runs(searches_of(&Entry::is_run), glance, compiler_);
    std::vector<bool> in_run = drop_untaken_runs();
    share_out();
    const std::vector<Search*> members =
        searches_of([&](const Entry& entry) { return !entry.is_run() && in_run[entry.first]; });
    prefetch(members, glance, compiler_);
    prefetch(searches_of([&](const Entry& entry) { return !in_run[entry.first]; }), options_,
             compiler_);
    Round of_members(members, glance, compiler_);
    of_runs.finish();
    of_members.finish();
    in_run = drop_untaken_runs();
    share_out();

    const std::vector<Run> all = runs([&](size_t search) { return least_time(search); });
    const std::vector<double> extra = detours(all, partition_.size());
    for (size_t i = 0; i < all.size(); ++i) {
      entries_[i].is_hopeful =
          !in_run[all[i].first] || extra[i] <= kLongestDetour * all[i].microseconds;
    }
  }

  /// Tunes the runs that are made of their regions' best kernels.
  void bridge_regions() {
    const size_t known = searches_.size();
    open_searches(&Planner::bridges_from);
    std::map<size_t, const Entry*> opened;
    for (const Entry& entry : entries_) {
      if (entry.search >= known) opened.try_emplace(entry.search, &entry);
    }
    parallel_for(std::ssize(opened), [&](int64_t i) {
      const Entry& entry = *opened.at(known + i);
      const int first = entry.first;
      const size_t before = entry_for(first, first + 1)->search,
                   between = entry_for(first + 1, first + 2)->search,
                   after = entry_for(first + 2, entry.end)->search;
      Search& search = searches_[entry.search];
      search.is_bridge = true;
      search.limit = least_time(before) + least_time(between) + least_time(after);
      estimate_bridges(search, searches_[before], searches_[after], options_);
    });
    drop_untaken_runs();
    share_out();
    Round(searches_of([&](const Entry& entry) { return entry.search >= known; }), options_,
          compiler_)
        .finish();
    drop_untaken_runs();
  }

  [[nodiscard]] std::vector<Run> runs(const std::function<double(size_t search)>& cost) const {
    std::vector<Run> all;
    for (const Entry& entry : entries_) all.push_back({entry.first, entry.end, cost(entry.search)});
    return all;
  }

  /// The places in `entries_` of those that make the plan.
  [[nodiscard]] std::vector<size_t> cover(const Picks& picks) const {
    return shortest_cover(runs([&](size_t search) { return picks[search].cost; }),
                          partition_.size());
  }

  [[nodiscard]] std::vector<int> sites(const Picks& picks) const {
    std::vector<int> counts(searches_.size());
    for (size_t i : cover(picks)) ++counts[entries_[i].search];
    return counts;
  }

  Fragment link(const Picks& picks) {
    Linker linker(partition_, options_.target, options_.usual);
    bool backwards = false;
    for (size_t i : cover(picks)) {
      const auto& [site, first, end, search, is_hopeful] = entries_[i];
      const Pick& pick = picks[search];
      Candidate chosen = searches_[search].ranking[pick.place];
      if (tactic_of(chosen, options_).triggers > 1) chosen.config["trigger"] = pick.trigger;
      // Large kernels take turns in direction, so each starts on what the last left in the cache.
      backwards = chosen.config.contains("backwards") && !backwards;
      if (backwards) chosen.config["backwards"] = true;
      const std::tuple key(search, pick.place, pick.trigger, backwards);
      if (!fragments_.contains(key)) fragments_[key] = build(site.region, chosen, options_);
      linker.add(site, fragments_[key], chosen.tactic,
                 chosen.is_measured ? chosen.microseconds : 0);
    }
    return std::move(linker).finish();
  }

  const Partition& partition_;
  const HostTensors& weights_;
  const PlanOptions& options_;
  Compiler compiler_;
  std::vector<Search> searches_;
  std::vector<Entry> entries_;
  std::map<std::tuple<size_t, size_t, int, bool>, Fragment> fragments_;
};

}  // namespace

Planned make_plan(const Graph& graph, const HostTensors& weights, PlanOptions options) {
  check_foreign_kernels(graph, options.target);
  for (const Node& node : graph.nodes) {
    if (node.op == Op::weight) options.weight_bytes += node.type.bytes().value();
  }
  const Partition partition(graph, options.live);
  Planned planned = Planner(partition, weights, options).run();
  if (!options.backend.is_timed) return planned;
  if (const std::optional<LargerSizes> larger = larger_sizes(graph, options.usual)) {
    planned.plan.variants[0].guard = larger->usual_guard;
    PlanOptions for_larger = options;
    for_larger.usual = larger->tuned_at;
    for_larger.level = std::min(options.level, std::max(options.level - 1, 2));
    add_variants(planned, Planner(partition, weights, for_larger).run());
  }
  return planned;
}

}  // namespace cupola
