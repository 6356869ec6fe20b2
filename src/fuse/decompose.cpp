#include "fuse/decompose.h"

#include <algorithm>

#include "fuse/group.h"
#include "ir/rewrite.h"
#include "ir/tangle.h"

namespace cupola {
namespace {

Value mean(Builder& b, Value x, const Ints& axes) {
  const Value sum = b.reduce(Op::add, x, axes);
  Expr count = 1;
  for (int64_t axis : axes) count = count * b.shape(x)[axis];
  const Value size = b.add(Op::size, {}, {{"of", Shape{count}}}, {DType::i64, b.shape(sum)});
  return b.add(Op::div, {sum, b.cast(size, b.dtype(x))});
}

/// Applies `op` between each element and its row's statistic.
Value with_row(Builder& b, Op op, Value x, Value statistic) {
  return b.add(op, {x, b.broadcast(statistic, b.shape(x))});
}

Value softmax(Builder& b, Value x, const Ints& axes) {
  const Value powers = b.add(Op::exp, {with_row(b, Op::sub, x, b.reduce(Op::max, x, axes))});
  // One division a row: one for each element would take as long as its trip through memory.
  const Value sum = b.reduce(Op::add, powers, axes);
  return with_row(b, Op::mul, powers, b.add(Op::div, {b.literal(1, b.type(sum)), sum}));
}

Value rms_norm(Builder& b, Value x, const Ints& axes, double epsilon) {
  const Value square = mean(b, b.add(Op::mul, {x, x}), axes);
  const Value padded = b.add(Op::add, {square, b.literal(epsilon, b.type(square))});
  return with_row(b, Op::mul, x, b.add(Op::rsqrt, {padded}));
}

Value concat_as_tree(Builder& b, const Values& parts, int64_t axis) {
  constexpr size_t kMostOperands = 256;  // A kernel's parameters have room for twice as many.
  if (parts.size() <= kMostOperands) return b.concat(parts, axis);
  Values joined;
  for (auto first = parts.begin(); first != parts.end();) {
    const auto end = first + std::min<ptrdiff_t>(kMostOperands, parts.end() - first);
    joined.push_back(b.concat({std::exchange(first, end), end}, axis));
  }
  return concat_as_tree(b, joined, axis);
}

/// Copies the indices and updates that are views of what a scatter writes to.
Value apart_from_base(Builder& b, const Node& scatter) {
  Values operands = scatter.operands;
  const Value base = base_of(b.graph(), scatter);
  for (Value& operand : std::span(operands).subspan(1)) {
    if (source_of(b.graph(), operand) == base) operand = b.add(Op::copy, {operand});
  }
  return b.clone(scatter, operands);
}

/// Stores a reshape's operand, if the two would tangle positions too much.
std::optional<Value> untangled(Builder& b, const Node& reshape) {
  const int64_t under = tangle_under(b.graph(), reshape.operands[0]);
  if (under == 1 || under * tangle_of(b.graph(), reshape) <= kMostTangle) return std::nullopt;
  return b.clone(reshape, {b.add(Op::copy, reshape.operands)});
}

}  // namespace

Graph decompose(const Graph& graph) {
  return rewrite(graph, [](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op == Op::overwrite) return node.operands[1];
    if (node.op == Op::unpack) return b.cast(node.operands[0], node.type.dtype);
    if (node.op == Op::concat) return concat_as_tree(b, node.operands, node.integer("axis"));
    if (node.op == Op::reshape) return untangled(b, node);
    if (node.op == Op::scatter) return apart_from_base(b, node);
    if (category(node.op) != Category::composite) return std::nullopt;
    const Ints axes = node.ints("axes");
    Value x = b.cast(node.operands[0], compute_type(node.type.dtype));
    // Centring first keeps the variance from cancelling.
    if (node.op == Op::layer_norm) x = with_row(b, Op::sub, x, mean(b, x, axes));
    x = node.op == Op::softmax ? softmax(b, x, axes) : rms_norm(b, x, axes, node.real("epsilon"));
    return b.cast(x, node.type.dtype);
  });
}

}  // namespace cupola
