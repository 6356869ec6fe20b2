#include <algorithm>

#include "ir/analysis.h"
#include "plan/tactic.h"

namespace cupola {
namespace {

/// Roughly what one multiprocessor does in a microsecond. Only ratios between estimates matter.
double flops_per_microsecond(const Node& anchor, int capability) {
  constexpr double kPlain = 0.4e6;
  const double tensor_cores = capability == 90 ? 6e6 : capability == 80 ? 2.8e6 : 1.3e6;
  if (is_half(anchor.type.dtype)) return tensor_cores;
  return anchor.integer("tf32") != 0 && capability >= 80 ? tensor_cores / 2 : kPlain;
}

}  // namespace

double roofline(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  const int capability = problem.target.capability();
  const double multiprocessors = std::max(problem.target.multiprocessors, 1);
  const auto usual = [&](Expr size) { return static_cast<double>(size.evaluate(problem.usual)); };

  double arithmetic = 0, bytes = 0;
  for (const Node& node : graph.nodes) {
    if (const Expr flops = flop_count(graph, node); flops != 0) {
      arithmetic += usual(flops) / flops_per_microsecond(node, capability);
    }
  }
  for (const Values* ends : {&graph.inputs, &graph.outputs}) {
    for (Value value : *ends) bytes += usual(graph[value].type.bytes());
  }
  const double bytes_per_microsecond = capability == 90 ? 23e3 : capability == 80 ? 15e3 : 8e3;
  return std::max(arithmetic, bytes / bytes_per_microsecond) / multiprocessors;
}

}  // namespace cupola
