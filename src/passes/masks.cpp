#include "passes/masks.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "ir/analysis.h"
#include "passes/guards.h"

namespace cupola {
namespace {

/// A mask that may be larger is not worth making at its largest, just to look at it.
constexpr int64_t kMostElements = int64_t{1} << 24;

Shape without_ones(Shape shape) {
  std::erase(shape, Expr(1));
  return shape;
}

Shape last_two(const Shape& shape) {
  return {shape.end() - std::min<ptrdiff_t>(2, std::ssize(shape)), shape.end()};
}

/// Whether a node's elements depend on their coordinates, and not on the sizes of the call.
bool ignores_sizes(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::literal:
    case Op::iota:
    case Op::broadcast:
    case Op::permute: return true;
    case Op::reshape:
      return without_ones(node.type.shape) == without_ones(graph[node.operands[0]].type.shape);
    case Op::slice:
      for (int axis = 0; axis < node.type.rank(); ++axis) {
        const Expr start = node.sizes("starts")[axis];
        const Expr room = graph[node.operands[0]].type.shape[axis].range().max;
        if (!start.is_constant() || node.sizes("steps")[axis] != 1 ||
            is_less(room - start, node.type.shape[axis].range().max)) {
          return false;
        }
      }
      return true;
    default: return category(node.op) == Category::scalar;
  }
}

}  // namespace

double rounded(double number, DType dtype) {
  if (dtype == DType::f64) return number;
  const auto single = static_cast<float>(number);
  if (dtype == DType::f16) return static_cast<float>(Float16(single));
  return dtype == DType::bf16 ? static_cast<float>(BFloat16(single)) : single;
}

Masks::Masks(const Graph& graph, const PassContext& context)
    : graph_(graph), context_(context), constants_(constants_of(graph)) {}

Masks::Pattern Masks::pattern(Rewriter& b, Value mask, bool keeps) {
  const Shape matrix = last_two(graph_[mask].type.shape);
  bool is_matrix = true;
  const Value source = look_through(graph_, mask, [&](const Node& view) {
    if (view.op != Op::broadcast && view.op != Op::reshape) return false;
    Shape under = last_two(graph_[view.operands[0]].type.shape);
    is_matrix = is_matrix && under == matrix;
    return true;
  });
  const auto [entry, is_new] = known_.try_emplace({source, keeps, is_matrix});
  std::map<Value, Value> copies;
  const std::optional<Value> largest = is_new ? at_largest(b, source, copies) : std::nullopt;
  if (!largest) return entry->second;

  const Type type = b.type(*largest);
  const auto equals = [&](double number) {
    return b.add(Op::eq, {*largest, b.literal(number, type)});
  };
  const bool is_added = is_float(type.dtype);
  const auto where_it_is = [&](bool truth) {
    return truth ? *largest : b.add(Op::bit_not, {*largest});
  };
  const Value kept = is_added ? equals(0) : where_it_is(keeps);
  if (assume(b, context_, kept)) return entry->second = {Pattern::Kind::keeps_all};
  if (!is_matrix) return {};

  const auto coordinate = [&](int64_t from_end) {
    return b.add(Op::iota, {}, {{"axis", type.rank() - from_end}}, {DType::i64, type.shape});
  };
  const Value is_past = b.add(Op::le, {coordinate(1), coordinate(2)});
  const auto is_causal = [&](Value hidden) {
    return assume(b, context_, b.add(Op::where, {is_past, kept, hidden}));
  };
  if (!is_added && is_causal(where_it_is(!keeps))) return entry->second = {Pattern::Kind::causal};
  // A pass can only ask whether a constant is some number, so it tries those that models use.
  if (!is_added || !is_causal(b.add(Op::bit_not, {kept}))) return {};
  for (double usual : {-HUGE_VAL, -greatest_of(type.dtype), -1e9, -1e4, -1e5, -1e6, -1e10, -1e30}) {
    const double added = rounded(usual, type.dtype);
    if (is_causal(equals(added))) return entry->second = {Pattern::Kind::causal, added};
  }
  return {};
}

/// A constant, of which `value` is a corner in every call.
std::optional<Value> Masks::at_largest(Rewriter& b, Value value,
                                       std::map<Value, Value>& known) const {
  if (constants_[value]) return b.mapped(value);
  if (known.contains(value)) return known[value];
  Node node = graph_[value];
  if (node.type.elements().range().max > kMostElements || !ignores_sizes(graph_, node)) {
    return std::nullopt;
  }
  for (Expr& size : node.type.shape) size = size.range().max;
  for (Value& operand : node.operands) {
    const std::optional<Value> largest = at_largest(b, operand, known);
    if (!largest) return std::nullopt;
    operand = *largest;
  }
  return known[value] = b.clone(node, node.operands);
}

}  // namespace cupola
