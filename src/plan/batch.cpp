#include "plan/batch.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/dump.h"
#include "base/hash.h"
#include "plan/agreement.h"
#include "plan/link.h"
#include "plan/scatter.h"
#include "plan/trial.h"

namespace cupola {
namespace {

/// A tactic's other candidates are skipped if its first few are all this much slower than the best.
constexpr double kOutclassed = 1.7;
constexpr int kChances = 4;
/// A region that may take less than this runs several times in one recording, or the launch of that
/// would be all that is timed.
constexpr double kShortMicroseconds = 100;
constexpr int kRunsIfShort = 8;
/// A region is bound by its weights if they are this many times the size of its other tensors.
constexpr int64_t kWeightsDominate = 8;
/// Weights that would need more copies take less time to read than a kernel does to start.
constexpr int64_t kMostCopies = 128;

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

std::optional<size_t> first_float_activation(const Region& region) {
  if (region.anchor(Op::fourier)) return std::nullopt;  // Which parts a NaN reaches is left open.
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

/// Its kernels by the names that CUPOLA_DUMP gives their sources, and its library calls by kind.
std::string steps_of(const Fragment& fragment) {
  std::vector<std::string> names;
  for (const Step& step : fragment.plan.variants[0].steps) {
    names.push_back(step.code.empty() ? step.kind : step.code + ".cu");
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

/// One trial, with what the reference gives on it.
class Judge {
 public:
  Judge(const Batch& batch, const PlanOptions& options, Compiler& compiler)
      : region_(batch.region),
        device_(*options.device),
        compiler_(compiler),
        trial_(device_, batch.reference.plan, draws_for(region_, options.usual)),
        tainted_(first_float_activation(region_)),
        copies_(copies_to_stay_cold(region_, options)),
        // The same for all, as fewer runs would each bear more of the launch.
        runs_(batch.built[0].candidate.estimate < kShortMicroseconds ? kRunsIfShort : 1) {
    try {
      const Executable reference = load(batch.reference);
      trial_.keep_indices_in_range(reference);
      expected_ = trial_.sample(reference);
      expected_nans_ = with_nan(reference);
    } catch (const DeviceError& error) {
      stop_if_ruined(device_, fmt::format("the reference ({})", steps_of(batch.reference)), error);
      throw;
    }
  }

  /// What the dump says of a candidate: its "microseconds", or why it is "rejected".
  Json verdict(const Batch::Built& built, double to_beat) {
    const auto& [candidate, fragment] = built;
    compiler_.wait(fragment.sources);
    try {
      const Executable executable = load(fragment);
      if (!agrees(region_.graph, trial_.sample(executable), expected_)) {
        return {{"rejected", "wrong numbers"}};
      }
      if (!keeps_nans(with_nan(executable), expected_nans_)) return {{"rejected", "loses a NaN"}};
      const std::optional<Fragment> in_place = without_base_copies(fragment, region_.graph);
      return {
          {"microseconds", in_place ? time(load(*in_place), to_beat) : time(executable, to_beat)},
          {"copies", copies_}};
    } catch (const OutOfMemory&) {
      throw;  // It says nothing of the candidate.
    } catch (const Error& error) {
      stop_if_ruined(device_, fmt::format("{} ({})", candidate, steps_of(fragment)), error);
      return {{"rejected", error.what()}};
    }
  }

 private:
  Executable load(const Fragment& fragment) {
    return {fragment.plan, compiler_.binaries(fragment), device_,
            [&](const std::string& input) { return trial_.input(std::stoi(input)); }};
  }

  double time(const Executable& executable, double to_beat) {
    return trial_.time(copies_ > 1 ? trial_.record_cold(executable, runs_, copies_)
                                   : trial_.record(executable, runs_),
                       to_beat);
  }

  Samples with_nan(const Executable& executable) {
    return tainted_ ? trial_.sample_with_nan(executable, *tainted_) : Samples();
  }

  const Region& region_;
  Device& device_;
  Compiler& compiler_;
  Trial trial_;
  std::optional<size_t> tainted_;
  int copies_, runs_;
  Samples expected_, expected_nans_;
};

}  // namespace

Batch::Batch(const Region& subject, const std::vector<Candidate>& candidates,
             const PlanOptions& options)
    : region(subject), reference(reference_for(region, options)) {
  for (const Candidate& candidate : candidates) {
    built.push_back({candidate, build(region, candidate, options)});
  }
}

Sources Batch::sources() const {
  Sources all = reference.sources;
  for (const auto& [candidate, fragment] : built)
    all.insert(fragment.sources.begin(), fragment.sources.end());
  return all;
}

int copies_to_stay_cold(const Region& region, const PlanOptions& options) {
  const int64_t cache = options.backend.cache_bytes(options.target);
  if (cache == 0 || options.weight_bytes <= cache) return 1;
  const Graph& graph = region.graph;
  int64_t weights = 0, others = 0;
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    (region.inputs[i] == Storage::weight ? weights : others) +=
        graph[graph.inputs[i]].type.bytes().evaluate(options.usual);
  }
  for (Value output : graph.outputs) {
    // Little is touched of a scatter's result, and of its base, if that was counted above.
    const int64_t bytes = graph[output].type.bytes().evaluate(options.usual);
    others += graph[output].op == Op::scatter ? -bytes : bytes;
  }
  if (weights <= kWeightsDominate * std::max<int64_t>(others, 0)) return 1;
  // A cache does not evict strictly by age, so the copies fill it twice.
  const int64_t copies = (2 * cache + weights - 1) / weights;
  return copies <= kMostCopies ? static_cast<int>(copies) : 1;
}

std::vector<Candidate> time_batch(const Batch& batch, const PlanOptions& options,
                                  Compiler& compiler, const std::function<void()>& tick) {
  Judge judge(batch, options, compiler);
  std::vector<Candidate> finishers;
  Json log = Json::array();
  for (const Batch::Built& built : batch.built) {
    Candidate candidate = built.candidate;
    if (is_outclassed(candidate.tactic, finishers)) continue;
    tick();
    const double to_beat = finishers.empty() ? INFINITY : finishers[0].microseconds;
    Json& entry = log.emplace_back(judge.verdict(built, to_beat));
    entry.update({{"tactic", candidate.tactic},
                  {"config", candidate.config},
                  {"estimate", candidate.estimate},
                  {"basis", candidate.basis}});
    if (entry.contains("rejected")) continue;
    candidate.microseconds = entry["microseconds"];
    candidate.is_measured = true;
    finishers.push_back(std::move(candidate));
    if (finishers.back().microseconds < kNoise * to_beat) {
      std::swap(finishers.front(), finishers.back());
    }
  }
  const std::string text = format_as(batch.region);
  dump(digest(text) + ".tuning.json",
       [&] { return Json{{"region", text}, {"candidates", log}}.dump(1); });
  return finishers;
}

}  // namespace cupola
