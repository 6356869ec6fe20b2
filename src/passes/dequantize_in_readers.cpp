#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/dequantized.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// For each value, how many nodes lead to it from a narrow value, if they only dequantise that.
/// Otherwise 0. They go through first operands.
std::vector<int> steps_from_narrow(const Graph& graph) {
  constexpr int kMostSteps = 8;
  const std::vector<bool> constants = constants_of(graph);
  std::vector<int> steps(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (constants[value] || node.operands.empty() || !is_float(node.type.dtype) ||
        is_fp8(node.type.dtype))
      continue;
    const bool is_step = node.op == Op::cast || category(node.op) == Category::view ||
                         ((node.op == Op::sub || node.op == Op::mul) &&
                          (graph[node.operands[1]].op == Op::literal ||
                           constants[look_through_views(graph, node.operands[1])]));
    const int before = steps[node.operands[0]];
    if (widens(graph, node) || (is_step && 0 < before && before < kMostSteps)) {
      steps[value] = before + 1;
    }
  }
  return steps;
}

Value repeated(Builder& b, Value value, int steps) {
  if (steps == 0) return value;
  Values operands = b[value].operands;
  operands[0] = repeated(b, operands[0], steps - 1);
  return b.clone(b[value], operands);
}

}  // namespace

Graph dequantize_in_readers(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<int> steps = steps_from_narrow(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Values& old = graph[b.current()].operands;
    const auto is_dequantized = [&](Value operand) { return steps[operand] > 0; };
    if (steps[b.current()] > 0 || std::ranges::none_of(old, is_dequantized)) return std::nullopt;
    Values operands = node.operands;
    for (size_t i = 0; i < old.size(); ++i) operands[i] = repeated(b, operands[i], steps[old[i]]);
    return b.clone(node, operands);
  });
}

}  // namespace cupola
