#include <algorithm>
#include <set>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/halves.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// Up to these sizes a chain can take the layer, its gate and the next layer as they are.
constexpr int64_t kChainedDepth = 256, kChainedWidth = 512;

class Gates {
 public:
  explicit Gates(const Graph& graph)
      : graph_(graph), users_(users_of(graph)), constants_(constants_of(graph)) {}

  /// The values from a wide layer to `result`, if only the halves of that are read, and they meet.
  [[nodiscard]] std::set<Value> layer_under(Value result) const {
    const Values& halves = users_[result];
    const auto are_halves = [&](int first) {
      return is_half_of_row(graph_, halves[first], 0) &&
             is_half_of_row(graph_, halves[1 - first], 1);
    };
    if (halves.size() != 2 || constants_[result] || !(are_halves(0) || are_halves(1))) return {};
    const std::set<Value> gate = scalar_followers(halves[0]), gated = scalar_followers(halves[1]);
    if (std::ranges::find_first_of(gate, gated) == gate.end()) return {};

    std::set<Value> path{result};
    while (category(graph_[*path.begin()].op) == Category::scalar) {
      const Values& operands = graph_[*path.begin()].operands;
      const auto next = std::ranges::find_if(operands, [&](Value v) { return leads_to_layer(v); });
      if (next == operands.end()) return {};
      path.insert(*next);
    }
    return is_wide_layer(graph_[*path.begin()]) ? path : std::set<Value>();
  }

 private:
  [[nodiscard]] bool leads_to_layer(Value value) const {
    const Op op = graph_[value].op;
    return users_[value].size() == 1 && !constants_[value] &&
           (op == Op::matmul || category(op) == Category::scalar);
  }

  [[nodiscard]] bool is_wide_layer(const Node& node) const {
    if (node.op != Op::matmul || !constants_[node.operands[1]]) return false;
    const Shape& weights = graph_[node.operands[1]].type.shape;
    const auto is_in_call = [&](Value user) { return user == kResult || !constants_[user]; };
    return std::ranges::count_if(users_[node.operands[1]], is_in_call) == 1 &&
           weights.size() == 2 && is_less(2 * kChainedWidth, weights[0]) &&
           is_less(kChainedDepth, weights[1]);
  }

  [[nodiscard]] std::set<Value> scalar_followers(Value start) const {
    std::set<Value> followers{start};
    for (Value value : followers) {  // Users come later, so the loop reaches them too.
      for (Value user : users_[value]) {
        if (user != kResult && category(graph_[user].op) == Category::scalar)
          followers.insert(user);
      }
    }
    return followers;
  }

  const Graph& graph_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
};

/// The columns of `value` that `half` takes, with the work on the `path` done only for those.
Value columns_of(Rewriter& b, const Graph& graph, Value value, const Node& half,
                 const std::set<Value>& path) {
  const Expr start = half.sizes("starts").back(), width = half.type.shape.back();
  if (!path.contains(value)) return b.slice(b.mapped(value), half.type.rank() - 1, start, width);
  Node node = graph[value];
  node.type.shape = half.type.shape;
  if (node.op == Op::matmul) {
    node.operands = {b.mapped(node.operands[0]),
                     b.slice(b.mapped(node.operands[1]), 0, start, width)};
  } else {
    for (Value& operand : node.operands) operand = columns_of(b, graph, operand, half, path);
  }
  b.origin = node.origin;
  return b.clone(node, node.operands);
}

}  // namespace

Graph split_gates(const Graph& graph, const PassContext& /*context*/) {
  const Gates gates(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::slice) return std::nullopt;
    const Value result = graph[b.current()].operands[0];
    const std::set<Value> path = gates.layer_under(result);
    if (path.empty()) return std::nullopt;
    return columns_of(b, graph, result, node, path);
  });
}

}  // namespace cupola
