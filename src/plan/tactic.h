#pragma once

// How a back end offers ways to run a region.

#include <span>

#include "fuse/region.h"
#include "runtime/device.h"

namespace cupola {

class Emitter;

/// A region, and what is known of where it will run.
struct Problem {
  const Region& region;
  const Target& target;
  const Bindings& usual;  ///< The sizes to tune for. A config must be right at all the others too.
  Device* device;         ///< Null unless the candidates will be run and checked on it.
  /// Whether all the graph's weights can stay in the cache from one call to the next.
  bool are_weights_cached = false;
};

struct Proposal {
  Json config;
  /// The cost model's guess. It orders and prunes the candidates, and picks one if none is timed,
  /// so whichever proposal of a region has the lowest must be sure to run.
  double microseconds;
  Json basis = {};  ///< What the guess is made of, which the dump shows.
};

/// A tactic's config for some regions, with its time if it has been timed, and else its estimate.
struct Ranked {
  std::string_view tactic;
  Json config;
  double microseconds;
};

struct Tactic {
  std::string_view name;
  /// None if it does not apply. Proposals must not depend on anything but the problem. Many threads
  /// propose and build at once.
  std::vector<Proposal> (*propose)(const Problem& problem);
  /// Adds the steps for one config. Whatever outputs it leaves, a generic step computes.
  void (*build)(const Problem& problem, const Json& config, Emitter& emitter);
  /// How many adjacent regions it takes as one.
  int span = 1;
  /// At how many points its kernel can let the next one start. Only neighbours can tell which is
  /// best, so it proposes none: the planner tries each in the whole graph, as the config's
  /// "trigger".
  int triggers = 1;
  /// For a tactic that takes `span` regions or more: whether it might take a longer run that starts
  /// with this one. It is offered ever longer runs until it says no.
  bool (*may_grow)(const Problem& problem) = nullptr;
  /// Roughly how many times as long as a small product's its kernels take to compile.
  double compile_cost = 1;
  /// In place of `propose`, for a tactic that has the kernels on either side of a run's second
  /// region do its work. There are too many pairs of those to time, so it is asked once the first
  /// region has been ranked, and the regions from the third on.
  std::vector<Proposal> (*bridge)(const Problem& problem, std::span<const Ranked> before,
                                  std::span<const Ranked> after) = nullptr;
};

/// Device code by name, before it is compiled.
using Sources = std::map<std::string, std::string>;

struct Backend {
  /// For every region one of these proposes something. The first that does is the plainest, and
  /// its first proposal is the reference that the tuner checks the others against.
  std::span<const Tactic> tactics;
  /// One step that runs a graph's scalar program. Its operands are the graph's inputs and
  /// outputs, in those spaces.
  Step (*generic)(const Graph& graph, const Problem& problem, Sources& sources);
  /// Source to binary. Thread-safe; null if no step has code. Throws InternalError if the source is
  /// at fault.
  std::string (*compile)(const std::string& source, const Target& target);
  /// Whether the tuner should time candidates, or take the cost model's word.
  bool is_timed;
  /// The source of the code that Device::when_changed() takes, if it takes any.
  std::string_view watcher = {};
  /// Whether a kernel may start before the one before it ends, so that triggers matter.
  bool (*overlaps)(const Target& target) = [](const Target&) { return false; };
  /// Those of the steps that its tactics make.
  const StepKinds* step_kinds = nullptr;
  /// The size of the cache that holds weights from one call to the next, if they all fit.
  int64_t (*cache_bytes)(const Target& target) = [](const Target&) { return int64_t{0}; };
  /// Whether it has products of FP8.
  bool (*has_fp8)(const Target& target) = [](const Target&) { return true; };
};

/// What a kernel adds to an estimate, however little it does.
constexpr double kLaunchMicroseconds = 2;

}  // namespace cupola
