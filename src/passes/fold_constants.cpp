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
    // Most of a scatter into a blank is never read.
    const auto is_scatter = [](const Node& each) { return each.op == Op::scatter; };
    if (graph[look_through(graph, value, is_scatter)].is_blank()) continue;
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

/// Stores no view of a live weight, and nothing that follows from one if little does.
void spare_live_weights(const Graph& graph, const std::set<std::string>& live,
                        std::vector<bool>& worth) {
  // The check costs as much as a few small kernels, and most of these will fuse into others.
  constexpr int kFewValues = 4;
  constexpr int64_t kFewElements = 1 << 20;
  const std::vector<Values> users = users_of(graph);
  const auto is_live = [&](Value value) {
    return graph[value].op == Op::weight && live.contains(graph[value].text("name"));
  };
  std::vector<bool> derived(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    if (value != look_through_views(graph, value) && is_live(look_through_views(graph, value))) {
      worth[value] = false;
    }
    derived[value] = std::ranges::any_of(
        graph[value].operands, [&](Value operand) { return derived[operand] || is_live(operand); });
  }

  // A value is stored if a call reads it, or reads a view of it that is not stored.
  std::vector<bool> in_call(graph.size());
  int stored = 0;
  bool is_little = true;
  for (Value value = graph.size() - 1; value >= 0; --value) {
    const bool is_read = std::ranges::any_of(
        users[value], [&](Value user) { return user == kResult || in_call[user]; });
    in_call[value] = is_read && !worth[value];
    if (!worth[value] || !derived[value]) continue;
    stored += is_read;
    is_little &= stored <= kFewValues && category(graph[value].op) != Category::anchor &&
                 graph[value].type.elements().value() <= kFewElements;
  }
  for (Value value = 0; is_little && value < graph.size(); ++value) {
    if (derived[value]) worth[value] = false;
  }
}

}  // namespace

Folded fold_constants(const Graph& graph, const std::set<std::string>& state_keys, bool are_live) {
  std::vector<bool> worth = worth_storing(graph);
  if (are_live) spare_live_weights(graph, state_keys, worth);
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
