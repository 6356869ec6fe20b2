#include <algorithm>
#include <cmath>
#include <set>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/dequantized.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

bool is_product(Op op) {
  return op == Op::matmul || op == Op::convolution || op == Op::attention || op == Op::recurrence ||
         op == Op::routed;
}

/// Whether an op's result is about as large, and as precise, as its operands.
bool can_stay_narrow(const Node& node) {
  switch (node.op) {
    case Op::mul: return node.operands[0] != node.operands[1];  // A square soon overflows.
    case Op::add:
    case Op::sub:
    case Op::neg:
    case Op::abs:
    case Op::min:
    case Op::max:
    case Op::tanh:
    case Op::sigmoid:
    case Op::gelu:
    case Op::concat: return true;
    case Op::pool: return node.text("combine") == "max";
    default: return category(node.op) == Category::view;
  }
}

/// Casts the value under the views, so that whatever computes that can store it narrow.
Value cast_under_views(Builder& b, Value value, DType dtype) {
  const Node& node = b[value];
  if (node.op == Op::literal)
    return b.add(Op::literal, {}, node.attributes, {dtype, node.type.shape});
  if (node.op == Op::cast && b.dtype(node.operands[0]) == dtype) return node.operands[0];
  if (category(node.op) != Category::view) return b.cast(value, dtype);
  return b.clone(node, {cast_under_views(b, node.operands[0], dtype)});
}

}  // namespace

Graph narrow_precision(const Graph& graph, const PassContext& context) {
  if (!context.precision) return graph;
  const DType narrow = *context.precision;
  const std::vector<bool> constants = constants_of(graph);
  // Each of these is widened again, so types stay as they were. A narrow user skips that cast.
  std::set<Value> narrowed;

  // Biases and modest literals follow the value that they meet. Other constants, such as a mask
  // of the lowest float, keep their range.
  const auto can_follow = [&](Value old) {
    const Node& source = graph[look_through_views(graph, old)];
    if (source.op == Op::literal) return std::abs(source.real("value")) <= 1024;
    return narrowed.contains(old);
  };
  const auto is_bias = [&](const Node& old, int side) {
    return old.op == Op::add && is_product(graph[old.operands[1 - side]].op) &&
           constants[look_through_views(graph, old.operands[side])] &&
           varies_by_channel_only(graph, old.operands[side]);
  };
  const auto stays_narrow = [&](const Node& old) {
    if (!can_stay_narrow(old) ||
        std::ranges::none_of(old.operands, [&](Value v) { return narrowed.contains(v); })) {
      return false;
    }
    return std::ranges::all_of(old.operands, can_follow) || is_bias(old, 0) || is_bias(old, 1);
  };

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.type.dtype != DType::f32 || constants[b.current()]) return std::nullopt;
    if (multiplies_narrow(b.graph(), node)) return std::nullopt;
    if (!is_product(node.op) && !stays_narrow(graph[b.current()])) return std::nullopt;
    Node inner = node;
    const size_t count = node.op == Op::attention ? 3  // Not its mask, nor the ids.
                         : node.op == Op::routed  ? 2
                                                  : node.operands.size();
    for (Value& operand : std::span(inner.operands).first(count)) {
      operand = cast_under_views(b, operand, narrow);
    }
    if (is_product(node.op)) inner.attributes["tf32"] = int64_t{0};
    narrowed.insert(b.current());
    return b.cast(b.clone(inner, inner.operands), DType::f32);
  });
}

}  // namespace cupola
