#include "passes/nested_scatters.h"

#include "base/check.h"
#include "ir/analysis.h"

namespace cupola {
namespace {

Shape any_element_of(const Shape& shape) {
  return unflatten(Expr::index("element", element_count(shape)), shape);
}

/// The integer that `value` has at `where`, if that follows from the coordinates alone.
std::optional<Expr> integer_at(const Graph& graph, Value value, const Shape& where) {
  const Node& node = graph[value];
  if (node.op == Op::iota) return where[node.integer("axis")];
  if (node.op == Op::size) return node.sizes("of")[0];
  if (node.op == Op::literal && Range{0, INT32_MAX}.contains(node.integer("value"))) {
    return node.integer("value");
  }
  if (category(node.op) != Category::view || node.op == Op::pad) return std::nullopt;
  return integer_at(graph, node.operands[0], view_source(graph, node, where));
}

/// Whether `view` holds the very elements that `scatter` writes, in the order of its updates.
bool is_destination(const Graph& graph, Value view, const Node& scatter) {
  const Shape written = any_element_of(graph[scatter.operands[1]].type.shape);
  Shape destination;
  for (int axis = 0; axis < scatter.type.rank(); ++axis) {
    const std::optional<Expr> index = integer_at(graph, scatter.operands[axis + 1], written);
    if (!index) return false;
    destination.push_back(*index);
  }
  const Value base = look_through_reshapes(graph, scatter.operands[0]);
  Shape read = any_element_of(graph[view].type.shape);
  for (; view != base; view = graph[view].operands[0]) {
    const Op op = graph[view].op;
    if (op != Op::slice && op != Op::reshape && op != Op::permute) return false;
    read = view_source(graph, graph[view], read);
  }
  return flatten(read, graph[base].type.shape) == flatten(destination, scatter.type.shape);
}

}  // namespace

std::optional<Value> merge_nested_scatters(Builder& b, const Node& outer) {
  const Node& inner = b[look_through_reshapes(b.graph(), outer.operands.back())];
  if (inner.op != Op::scatter || outer.text("combine") != "copy" ||
      !is_destination(b.graph(), inner.operands[0], outer)) {
    return std::nullopt;
  }
  Values operands{outer.operands[0]};
  Values lookup(inner.operands.begin(), inner.operands.end() - 1);
  for (int axis = 0; axis < outer.type.rank(); ++axis) {
    lookup[0] = b.reshape(outer.operands[axis + 1], inner.type.shape);
    operands.push_back(b.add(Op::gather, lookup));
  }
  // A gather clamps an index that is outside the view, but its update must be dropped.
  const Type type = b.type(lookup[1]);
  for (int axis = 0; axis < inner.type.rank(); ++axis) {
    const Value index = lookup[axis + 1];
    const Expr size = inner.type.shape[axis];
    const std::optional<Expr> known = integer_at(b.graph(), index, any_element_of(type.shape));
    if (known && is_less(-1, *known) && is_less(*known, size)) continue;
    const Value end = b.add(Op::size, {}, {{"of", Shape{size}}}, type);
    const Value is_inside = b.add(
        Op::bit_and, {b.add(Op::le, {b.literal(0, type), index}), b.add(Op::lt, {index, end})});
    operands[1] = b.add(Op::where, {is_inside, operands[1], b.literal(-1, type)});
  }
  operands.push_back(inner.operands.back());
  return b.clone(inner, operands);
}

}  // namespace cupola
