#include "plan/tuner.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/build_id.h"
#include "base/cache.h"
#include "base/check.h"
#include "base/dump.h"
#include "base/hash.h"
#include "plan/agreement.h"
#include "plan/link.h"
#include "plan/trial.h"

namespace cupola {
namespace {

/// How many of each tactic's proposals a level times. They are taken in the cost model's order,
/// so each level's candidates include the lower level's.
constexpr std::array<int, 6> kTimedByLevel{0, 2, 6, 12, 32, 64};
/// NVRTC parses one source at a time, so more cores do not shorten a build of many kernels. The
/// default level therefore tries fewer proposals where they would come to more than this.
constexpr int kDefaultLevel = 3;
constexpr size_t kMostKernels = 640;
/// The cost model is rough, but not by this factor.
constexpr double kHopeless = 6;
/// A tactic's other entrants are skipped if its first few are all this much slower than the best.
constexpr double kOutclassed = 1.7;
constexpr int kChances = 4;
constexpr size_t kKept = 12;
/// A region that may take less than this runs several times in one recording, or the launch of that
/// would be all that is timed.
constexpr double kShortMicroseconds = 100;

struct Entrant {
  Candidate candidate;
  Fragment fragment;
};

/// A contest that is about to be timed.
struct Heat {
  Contest* contest;
  Fragment reference;
  std::vector<Entrant> entrants;
};

std::vector<Candidate> shortlist(const std::vector<Candidate>& sorted, int level) {
  std::vector<Candidate> kept;
  std::map<std::string, int> taken;
  for (const Candidate& candidate : sorted) {
    if (candidate.microseconds > kHopeless * sorted[0].microseconds) break;
    const int before = taken[candidate.tactic]++;
    if (before >= kTimedByLevel.at(level)) continue;
    const auto lowest = std::ranges::upper_bound(kTimedByLevel, before) - kTimedByLevel.begin();
    kept.push_back(candidate);
    if (kept.size() > 1) kept.back().level = static_cast<int>(lowest);
  }
  return kept;
}

Sources sources_of(const std::vector<Heat>& heats) {
  Sources sources;
  for (const Heat& heat : heats) {
    sources.insert(heat.reference.sources.begin(), heat.reference.sources.end());
    for (const auto& [candidate, fragment] : heat.entrants) {
      sources.insert(fragment.sources.begin(), fragment.sources.end());
    }
  }
  return sources;
}

/// Drops each tactic's last entrants until few enough kernels are left, or the lower level's.
void thin_out(std::vector<Heat>& heats) {
  for (int kept = kTimedByLevel[kDefaultLevel] - 1;
       kept >= kTimedByLevel[kDefaultLevel - 1] && sources_of(heats).size() > kMostKernels;
       --kept) {
    for (Heat& heat : heats) {
      std::map<std::string, int> taken;
      std::vector<Entrant> fewer;
      for (Entrant& entrant : heat.entrants) {
        if (taken[entrant.candidate.tactic]++ < kept) fewer.push_back(std::move(entrant));
      }
      heat.entrants = std::move(fewer);
    }
  }
}

/// A region, or a run of them, by the plainest tactics. It takes its weights as inputs.
Fragment reference_for(const Region& region, const PlanOptions& options) {
  const Partition partition(region.graph);
  Linker linker(partition, options.target, options.usual);
  for (int i = 0; i < partition.size(); ++i) {
    const Site site = partition.site(i);
    const Candidate plain = plainest(site.region, options);
    linker.add(site, build(site.region, plain, options), plain.tactic, 0);
  }
  return std::move(linker).finish();
}

/// Weights are scaled as a network's are, so that sums stay near 1.
std::vector<double> input_scales(const Region& region) {
  std::vector<double> scales;
  for (Value input : region.graph.inputs) {
    const Shape& shape = region.graph[input].type.shape;
    const bool is_matrix = region.inputs[scales.size()] == Storage::weight && shape.size() > 1;
    const int64_t fan_in = is_matrix ? element_count(std::span(shape).subspan(1)).value() : 1;
    scales.push_back(std::min(1., 3 / std::sqrt(static_cast<double>(fan_in))));
  }
  return scales;
}

std::optional<size_t> first_float_activation(const Region& region) {
  for (size_t i = 0; i < region.inputs.size(); ++i) {
    const DType dtype = region.graph[region.graph.inputs[i]].type.dtype;
    if (region.inputs[i] != Storage::weight && is_float(dtype)) return i;
  }
  return std::nullopt;
}

bool is_outclassed(const std::string& tactic, const std::vector<Candidate>& finishers) {
  int tried = 0;
  for (const Candidate& finisher : finishers) {
    if (finisher.tactic != tactic) continue;
    if (finisher.microseconds < kOutclassed * finishers[0].microseconds) return false;
    ++tried;
  }
  return tried >= kChances;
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

/// Times the entrants, and drops those that fail or whose numbers are wrong.
std::vector<Candidate> run(const Heat& heat, const PlanOptions& options, Compiler& compiler,
                           const std::function<void()>& tick) {
  const Region& region = heat.contest->region;
  Device& device = *options.device;
  Trial trial(device, heat.reference.plan, input_scales(region));
  const auto load = [&](const Fragment& fragment) {
    return Executable(fragment.plan, compiler.binaries(fragment), device,
                      [&](const std::string& input) { return trial.input(std::stoi(input)); });
  };
  const std::optional<size_t> tainted = first_float_activation(region);
  const auto with_nan = [&](const Executable& executable) {
    return tainted ? trial.sample_with_nan(executable, *tainted) : Samples();
  };
  const Executable reference = load(heat.reference);
  const Samples expected = trial.sample(reference), expected_nans = with_nan(reference);

  // The same for all, as fewer runs would each bear more of the launch.
  const int runs = heat.entrants[0].candidate.estimate < kShortMicroseconds ? 8 : 1;
  std::vector<Candidate> finishers;  // The incumbent first.
  Json log = Json::array();
  for (const auto& [proposed, fragment] : heat.entrants) {
    if (is_outclassed(proposed.tactic, finishers)) continue;
    tick();
    Json& entry = log.emplace_back(Json{{"tactic", proposed.tactic},
                                        {"config", proposed.config},
                                        {"estimate", proposed.microseconds}});
    try {
      const Executable executable = load(fragment);
      if (!agrees(region.graph, trial.sample(executable), expected)) {
        entry["rejected"] = "wrong numbers";
        continue;
      }
      if (!keeps_nans(with_nan(executable), expected_nans)) {
        entry["rejected"] = "loses a NaN";
        continue;
      }
      const double to_beat = finishers.empty() ? INFINITY : finishers[0].microseconds;
      const double microseconds = trial.time(trial.record(executable, runs), to_beat);
      entry["microseconds"] = microseconds;
      finishers.push_back({proposed.tactic, proposed.config, microseconds, true, proposed.estimate,
                           proposed.level});
      if (microseconds < kNoise * to_beat) std::swap(finishers.front(), finishers.back());
    } catch (const OutOfMemory&) {
      throw;  // It says nothing of the candidate.
    } catch (const Error& error) {
      entry["rejected"] = error.what();
    }
  }
  const std::string text = format_as(region);
  dump(digest(text) + ".tuning.json",
       [&] { return Json{{"region", text}, {"candidates", log}}.dump(1); });
  return ranking_of(std::move(finishers));
}

}  // namespace

std::string tuning_key(std::string_view subject, const PlanOptions& options) {
  return fmt::format("{}\n{}\n{}", kBuildId,
                     Json{options.target, options.level, options.usual}.dump(), subject);
}

void rank(const std::vector<Contest*>& contests, const PlanOptions& options, Compiler& compiler) {
  const bool wants_timings = options.backend.is_timed && options.level > 0;
  const Cache cache("timings");
  const auto key = [&](const Contest& c) {
    return tuning_key(fmt::format("{} {}", c.span, c.region), options);
  };
  const auto total = static_cast<int>(contests.size());

  std::vector<Heat> heats;
  for (int i = 0; i < total; ++i) {
    Contest& contest = *contests[i];
    if (const auto cached = wants_timings ? cache.find(key(contest)) : std::nullopt) {
      contest.ranking = Json::parse(*cached);
      continue;
    }
    options.progress("choosing candidates", i, total);
    contest.ranking = propose(contest.region, contest.span, options);
    std::ranges::stable_sort(contest.ranking, {}, &Candidate::microseconds);
    if (contest.ranking.empty() || !options.backend.is_timed) continue;
    dump(digest(key(contest)) + ".estimates.json", [&] {
      return Json{{"region", format_as(contest.region)}, {"candidates", contest.ranking}}.dump(1);
    });
    if (!wants_timings || !options.device) continue;
    // On a trial's indices, which are all zero, a scatter's updates would race.
    if (contest.region.anchor(Op::scatter)) continue;

    Heat& heat = heats.emplace_back(Heat{&contest, reference_for(contest.region, options), {}});
    for (const Candidate& candidate : shortlist(contest.ranking, options.level)) {
      heat.entrants.push_back({candidate, build(contest.region, candidate, options)});
    }
  }
  if (options.level == kDefaultLevel) thin_out(heats);
  compiler.compile(sources_of(heats));

  for (int i = 0; i < std::ssize(heats); ++i) {
    const auto tick = [&] { options.progress("timing", i, static_cast<int>(heats.size())); };
    Contest& contest = *heats[i].contest;
    contest.ranking = run(heats[i], options, compiler, tick);
    if (!contest.ranking.empty()) {
      cache.store(key(contest), Json(contest.ranking).dump());
    } else if (contest.span == 1) {
      contest.ranking = {plainest(contest.region, options)};
    }
  }
}

}  // namespace cupola
