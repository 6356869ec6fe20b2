#include <algorithm>

#include "fuse/program.h"
#include "ir/rewrite.h"
#include "passes/nested_scatters.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

bool is_empty(const Type& type) { return type.elements() == 0; }

/// As the positions of a single token are, counted from the first.
bool is_zero(const Node& node) {
  return node.is_literal(0) || (node.op == Op::iota && node.type.shape[node.integer("axis")] == 1);
}

/// Whether every value of `from` is a value of `to`.
bool is_exact_cast(DType from, DType to) {
  if (from == DType::boolean) return true;
  if (is_float(from) != is_float(to)) return false;
  return size_of(to) > size_of(from);
}

std::optional<Value> without_empty_operands(Builder& b, const Node& node) {
  Values kept = node.operands;
  if (std::erase_if(kept, [&](Value v) { return is_empty(b.type(v)); }) == 0) return std::nullopt;
  if (node.op == Op::concat) return b.concat(kept, node.integer("axis"));
  // Every index is a fault, to be reported.
  if (node.op == Op::gather || node.op == Op::bag) return std::nullopt;
  if (node.op == Op::scatter) return node.operands[0];
  if (node.op == Op::attention && !is_empty(b.type(node.operands[2]))) {
    // Queries and keys of no depth have products of zero, which still weigh the values.
    Values operands = node.operands;
    for (Value& heads : std::span(operands).first(2)) {
      Type type = b.type(heads);
      type.shape[3] = 1;
      heads = b.literal(0, type);
    }
    return b.clone(node, operands);
  }
  if (!node.attributes.contains("combine")) return b.literal(0, node.type);
  if (node.text("combine") == "argmax") return b.literal(-1, node.type);
  const Scalar start = identity(parse_op(node.text("combine")), node.type.dtype);
  return b.add(Op::literal, {}, {{"value", std::visit([](auto v) { return Attribute(v); }, start)}},
               node.type);
}

std::optional<Value> simplify_scalar(Builder& b, const Node& node) {
  const Value x = node.operands[0], y = node.operands.back();
  switch (node.op) {
    case Op::copy:  // That of a concat has it stored, where readers would pick through its parts.
      if (b[x].op != Op::concat) return x;
      break;
    case Op::cast: {
      const bool is_redundant =
          b[x].op == Op::cast && is_exact_cast(b.dtype(b[x].operands[0]), b.dtype(x));
      if (is_redundant) return b.cast(b[x].operands[0], node.type.dtype);
      if (b.dtype(x) == node.type.dtype) return x;
      break;
    }
    case Op::mul:
      if (b[x].is_literal(1)) return y;
      [[fallthrough]];
    case Op::div:
      if (b[y].is_literal(1)) return x;
      break;
    case Op::add:  // For floats it is no identity: -0 + 0 is +0.
      if (is_float(node.type.dtype)) break;
      if (is_zero(b[y])) return x;
      if (is_zero(b[x])) return y;
      break;
    case Op::where:
      if (b[x].op == Op::literal) return b[x].is_literal(0) ? y : node.operands[1];
      break;
    default: break;
  }
  return std::nullopt;
}

/// op(broadcast(a), broadcast(b)) becomes broadcast(op(a, b)), over the axes that all repeat.
std::optional<Value> hoist_above_broadcasts(Builder& b, const Node& node) {
  Shape shape(node.type.shape.size(), 1);
  for (Value operand : node.operands) {
    if (b[operand].op == Op::literal) continue;
    if (b[operand].op != Op::broadcast) return std::nullopt;
    const Shape& from = b.shape(b[operand].operands[0]);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (from[axis] != 1) shape[axis] = from[axis];
    }
  }
  if (shape == node.type.shape) return std::nullopt;
  Values operands;
  for (Value operand : node.operands) {
    const Node& from = b[operand];
    operands.push_back(from.op == Op::literal
                           ? b.add(Op::literal, {}, from.attributes, {from.type.dtype, shape})
                           : b.broadcast(from.operands[0], shape));
  }
  return b.broadcast(b.clone(node, operands), node.type.shape);
}

/// What a concatenation's parts were cut from, if they make up all of that in order.
std::optional<Value> without_cuts(Builder& b, const Node& node) {
  const int64_t axis = node.integer("axis");
  const Node& first = b[node.operands[0]];
  if (first.op != Op::slice || b.type(first.operands[0]) != node.type) return std::nullopt;
  Shape starts(node.type.shape.size());
  for (Value part : node.operands) {
    const Node& slice = b[part];
    if (slice.op != Op::slice || slice.operands != first.operands ||
        slice.sizes("starts") != starts || slice.sizes("steps") != Shape(starts.size(), 1)) {
      return std::nullopt;
    }
    starts[axis] = starts[axis] + slice.type.shape[axis];
  }
  return first.operands[0];
}

/// A batch of matrices that are all the same one is that one.
std::optional<Value> share_matrix(Builder& b, const Node& node) {
  const Node& right = b[node.operands[1]];
  if (right.type.rank() == 2) return std::nullopt;
  const Value source = right.op == Op::broadcast ? right.operands[0] : node.operands[1];
  const Shape matrix(right.type.shape.end() - 2, right.type.shape.end());
  const Shape& from = b.shape(source);
  if (element_count(std::span(from).first(from.size() - 2)) != 1 ||
      !std::equal(matrix.begin(), matrix.end(), from.end() - 2)) {
    return std::nullopt;
  }
  return b.clone(node, {node.operands[0], simplest_reshape(b, source, matrix)});
}

}  // namespace

Graph simplify(const Graph& graph, const PassContext& /*context*/) {
  return rewrite(graph, [](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op == Op::input || node.op == Op::overwrite) return std::nullopt;
    if (is_empty(node.type)) return b.literal(0, node.type);
    if (const auto result = without_empty_operands(b, node)) return result;
    if (category(node.op) == Category::view) return simplest_view(b, node);
    if (node.op == Op::concat && node.operands.size() == 1) return node.operands[0];
    if (node.op == Op::concat) return without_cuts(b, node);
    if (node.op == Op::scatter) return merge_nested_scatters(b, node);
    if (node.op == Op::matmul) return share_matrix(b, node);
    if (category(node.op) != Category::scalar) return std::nullopt;
    const std::optional<Value> result = simplify_scalar(b, node);
    return result ? result : hoist_above_broadcasts(b, node);
  });
}

}  // namespace cupola
