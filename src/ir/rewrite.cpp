#include "ir/rewrite.h"

#include "base/check.h"

namespace cupola {
namespace {

Values renumber(Values values, const Values& numbers) {
  for (Value& value : values) value = numbers[value];
  return values;
}

}  // namespace

Graph rewrite(const Graph& graph, const Rewriter::Rule& rule) {
  Graph result;
  Rewriter rewriter(result);
  for (Node node : graph.nodes) {
    node.operands = renumber(node.operands, rewriter.mapped_);
    rewriter.origin = node.origin;
    const std::optional<Value> replacement = rule(rewriter, node);
    if (replacement) {
      require(result[*replacement].type == node.type, "a rewrite of {} gave {}, not {}", node.op,
              result[*replacement].type, node.type);
    }
    rewriter.mapped_.push_back(replacement ? *replacement : result.add(std::move(node)));
  }
  result.outputs = renumber(graph.outputs, rewriter.mapped_);
  for (Value assumption : graph.assumptions) rewriter.assume(rewriter.mapped_[assumption]);
  return without_dead_code(result);
}

Graph without_dead_code(const Graph& graph) {
  std::vector<bool> live(graph.size());
  for (const Values* roots : {&graph.inputs, &graph.outputs, &graph.assumptions}) {
    for (Value root : *roots) live[root] = true;
  }
  for (Value value = graph.size() - 1; value >= 0; --value) {
    for (Value operand : graph[value].operands) live[operand] = live[operand] || live[value];
  }
  Graph result;
  Values numbers(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    if (!live[value]) continue;
    numbers[value] = result.size();
    result.nodes.push_back(graph[value]);
    result.nodes.back().operands = renumber(graph[value].operands, numbers);
  }
  result.inputs = renumber(graph.inputs, numbers);
  result.outputs = renumber(graph.outputs, numbers);
  result.assumptions = renumber(graph.assumptions, numbers);
  return result;
}

}  // namespace cupola
