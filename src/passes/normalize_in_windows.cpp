// Windowed attention pads its normalised tokens and regroups them. No strides describe that, so the
// rows would be copied for the layer after it. A norm can as well read its rows in their new order.

#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Whether a view moves, or adds, whole rows.
bool keeps_rows(const Graph& graph, const Node& view) {
  const Shape &from = graph[view.operands[0]].type.shape, &to = view.type.shape;
  if (from.empty() || to.empty() || from.back() != to.back()) return false;
  return view.op == Op::reshape || (view.op == Op::pad && view.sizes("low").back() == 0) ||
         (view.op == Op::permute && view.ints("order").back() == view.type.rank() - 1);
}

/// Both are in the order of their computation.
struct Chain {
  Values norm;  ///< With the work by channel after it.
  Values views;
};

/// What leads from a norm of rows to `value`, if nothing else reads any of that.
std::optional<Chain> chain_to(const Graph& graph, const std::vector<Values>& users, Value value) {
  Chain chain;
  const Value end = value;
  for (; category(graph[value].op) == Category::view; value = graph[value].operands[0]) {
    if (!keeps_rows(graph, graph[value]) || (value != end && users[value].size() > 1))
      return std::nullopt;
    chain.views.insert(chain.views.begin(), value);
  }
  if (strided_view(graph, end, [&](Value v) { return v == value; })) return std::nullopt;

  const auto by_channel = [&](Value operand) { return varies_by_channel_only(graph, operand); };
  while (users[value].size() == 1) {
    const Node& node = graph[value];
    chain.norm.insert(chain.norm.begin(), value);
    if (node.op == Op::layer_norm || node.op == Op::rms_norm) {
      return node.ints("axes") == Ints{node.type.rank() - 1} ? std::optional(chain) : std::nullopt;
    }
    Values rows = node.operands;
    std::erase_if(rows, by_channel);
    if (category(node.op) != Category::scalar || rows.size() != 1) break;
    value = rows[0];
  }
  return std::nullopt;
}

Value through_views(Builder& b, const Graph& graph, const Values& views, Value value) {
  for (Value view : views) {
    Node same = graph[view];
    same.type.dtype = b.dtype(value);
    value = b.clone(same, {value});
  }
  return value;
}

}  // namespace

Graph normalize_in_windows(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Value current = b.current();
    const auto multiplies_it = [&](Value user) {
      return user != kResult && graph[user].op == Op::matmul && graph[user].operands[0] == current;
    };
    if (category(node.op) != Category::view || constants[current] ||
        !std::ranges::all_of(users[current], multiplies_it)) {
      return std::nullopt;
    }
    const std::optional<Chain> chain = chain_to(graph, users, current);
    if (!chain) return std::nullopt;

    const Shape& shape = node.type.shape;
    Value before = graph[chain->norm[0]].operands[0];
    Value rows = through_views(b, graph, chain->views, b.mapped(before));
    for (Value value : chain->norm) {
      Node step = graph[value];
      for (Value& operand : step.operands) {
        operand =
            operand == before ? rows : b.broadcast(channel_vector(b, b.mapped(operand)), shape);
      }
      if (value == chain->norm[0]) step.attributes["axes"] = Shape{node.type.rank() - 1};
      step.type.shape = shape;
      b.origin = step.origin;
      rows = b.clone(step, step.operands);
      before = value;
    }
    if (std::ranges::none_of(chain->views, [&](Value v) { return graph[v].op == Op::pad; }))
      return rows;
    const Value all = b.literal(1, {DType::boolean, graph[before].type.shape});
    return b.add(Op::where,
                 {through_views(b, graph, chain->views, all), rows, b.literal(0, node.type)});
  });
}

}  // namespace cupola
