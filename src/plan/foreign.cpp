#include "plan/foreign.h"

#include <set>

#include "base/check.h"
#include "ir/launch.h"

namespace cupola {

void check_foreign_kernels(const Graph& graph, const Target& target) {
  for (const Node& node : graph.nodes) {
    if (node.op != Op::launch) continue;
    const ForeignKernel kernel = ForeignKernel::of(node);
    require<UnsupportedError>(kernel.architecture == target.architecture,
                              "the Triton kernel '{}' was compiled for {}, so it cannot run on {}: "
                              "compile the model for the GPU that is to run it",
                              kernel.entry, kernel.architecture, target.architecture);
    require<UnsupportedError>(kernel.shared_bytes <= target.shared_bytes,
                              "the Triton kernel '{}' needs {} bytes of shared memory, and this "
                              "GPU has {}: give it smaller blocks or fewer stages",
                              kernel.entry, kernel.shared_bytes, target.shared_bytes);
  }
}

Binaries foreign_code(const Graph& graph, const Binaries& binaries) {
  Binaries found;
  for (const Node& node : graph.nodes) {
    if (node.op != Op::launch) continue;
    const ForeignKernel kernel = ForeignKernel::of(node);
    require<EngineFileError>(binaries.contains(kernel.code),
                             "the code of the Triton kernel '{}' is missing", kernel.entry);
    found[kernel.code] = binaries.at(kernel.code);
  }
  return found;
}

void drop_foreign_steps(Variant& variant, const Binaries& supplied) {
  const Waits waits = std::exchange(variant.waits, {});
  std::vector<std::set<int>> ends;  // By old step: the new ones that stand for it.
  for (Step& step : std::exchange(variant.steps, {})) {
    std::set<int> before;
    if (!waits.empty()) {
      for (int earlier : waits[ends.size()])
        before.insert(ends[earlier].begin(), ends[earlier].end());
    }
    if (supplied.contains(step.code)) {
      ends.push_back(std::move(before));
      continue;
    }
    if (!waits.empty()) variant.waits.emplace_back(before.begin(), before.end());
    ends.push_back({static_cast<int>(variant.steps.size())});
    variant.steps.push_back(std::move(step));
  }
}

}  // namespace cupola
