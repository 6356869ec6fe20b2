#include "passes/fold_constants.h"

#include <algorithm>

#include "base/check.h"
#include "ir/analysis.h"
#include "ir/rewrite.h"

namespace cupola {
namespace {

/// For each value, whether it is a constant that is better stored than made where it is read.
std::vector<bool> worth_storing(const Graph& graph) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  std::vector<bool> worth(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (!constants[value]) continue;
    if (category(node.op) != Category::view) {
      worth[value] = category(node.op) != Category::leaf || node.op == Op::weight;
      continue;
    }
    // A view is applied ahead of time unless that would store some elements twice.
    const Value source = node.operands[0];
    const auto is_slice = [&](Value user) {
      return user != kResult && graph[user].op == Op::slice;
    };
    Expr read = 0;
    for (Value user : users[source])
      read = read + (is_slice(user) ? graph[user] : graph[source]).type.elements();
    worth[value] = worth[source] && node.op != Op::broadcast && node.op != Op::reshape &&
                   !is_less(graph[source].type.elements(), read);
  }
  return worth;
}

}  // namespace

Folded fold_constants(const Graph& graph, const std::set<std::string>& state_keys) {
  const std::vector<bool> worth = worth_storing(graph);
  std::map<std::string, Value> by_name;
  Graph calls = graph;
  calls.assumptions.clear();

  Folded folded;
  folded.graph = rewrite(calls, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (!worth[b.current()]) return std::nullopt;
    const std::string name = fmt::format("{}", b.current());
    by_name[name] = b.current();
    return b.add(Op::weight, {}, {{"name", name}}, node.type);
  });

  // Only the outermost constants are still read.
  Values roots;
  for (const Node& node : folded.graph.nodes) {
    if (node.op != Op::weight) continue;
    folded.recipe.names.push_back(node.text("name"));
    roots.push_back(by_name.at(node.text("name")));
  }
  Graph& recipe = folded.recipe.graph;
  recipe = graph;
  recipe.inputs.clear();
  recipe.outputs = roots;
  recipe = without_dead_code(recipe);
  for (const Node& node : recipe.nodes) {
    if (node.op == Op::weight && state_keys.contains(node.text("name"))) {
      folded.recipe.state_keys.insert(node.text("name"));
    }
  }
  return folded;
}

}  // namespace cupola
