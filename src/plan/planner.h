#pragma once

#include "plan/tactic.h"

namespace cupola {

/// Told a stage's name, the work done and its total. It may throw, to stop the build.
using Progress = std::function<void(std::string_view stage, int done, int total)>;

struct PlanOptions {
  const Backend& backend;
  Target target;
  Device* device;  ///< Null when the target is not in this machine.
  Bindings usual = {};
  int level = 0;  ///< 0 times nothing, and 5 searches longest.
  Progress progress = [](std::string_view, int, int) {};
  /// The weights that will be read from the model's own tensors, and so are costly to pack.
  std::set<std::string> live = {};
  /// Of all the graph's weights. make_plan() fills it in.
  int64_t weight_bytes = 0;
  /// The code that the graph's launches name, which another compiler has made.
  Binaries supplied = {};

  /// Whether the weights fit the cache beside all else, and beside the copies that it makes of
  /// some.
  [[nodiscard]] bool are_weights_cached() const {
    return 5 * weight_bytes <= 3 * backend.cache_bytes(target);
  }
};

struct Planned {
  Plan plan;
  Binaries binaries;
};

/// Fuses a graph, chooses a tactic for each region, and compiles what those need.
Planned make_plan(const Graph& graph, const HostTensors& weights, PlanOptions options);

/// How many kernels this process has asked a back end to compile.
int64_t kernels_compiled();

}  // namespace cupola
