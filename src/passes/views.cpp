#include "passes/views.h"

#include <algorithm>

#include "base/check.h"
#include "ir/analysis.h"

namespace cupola {
namespace {

std::optional<StridedView> channel_view(const Graph& graph, Value value) {
  const Value source = look_through_views(graph, value);
  auto view = strided_view(graph, value, [&](Value v) { return v == source; });
  if (!view || view->strides.empty()) return std::nullopt;
  Shape expected(view->strides.size());
  expected.back() = view->strides.back() == 0 ? 0 : 1;
  return view->strides == expected ? view : std::nullopt;
}

/// The nearest value under the view `value` that has the same elements in the same order.
std::optional<Value> same_order_source(const Graph& graph, Value value) {
  const Type& type = graph[value].type;
  // Chains are short once merged, so looking further would rarely pay.
  Value source = value;
  for (int depth = 0; depth < 4 && category(graph[source].op) == Category::view; ++depth) {
    source = graph[source].operands[0];
    if (graph[source].type.elements() != type.elements()) continue;
    const auto view = strided_view(graph, value, [&](Value v) { return v == source; });
    if (view && view->offset == 0 && is_dense(view->strides, type.shape)) return source;
  }
  return std::nullopt;
}

}  // namespace

Value simplest_reshape(Builder& b, Value x, const Shape& shape) {
  return simplest_view(b, {Op::reshape, {x}, {}, {b.dtype(x), shape}});
}

Value simplest_permute(Builder& b, Value x, const Ints& order) {
  return simplest_view(b, {Op::permute, {x}, {{"order", to_shape(order)}}});
}

Value simplest_view(Builder& b, const Node& node) {
  const Node& under = b[node.operands[0]];
  if (node.op == Op::reshape) {
    const Value source = look_through_reshapes(b.graph(), node.operands[0]);
    if (b[source].op != Op::literal) return b.reshape(source, node.type.shape);
  }
  if (node.op == Op::permute && under.op == Op::permute) {
    Ints order = node.ints("order");
    for (int64_t& axis : order) axis = under.ints("order")[axis];
    return simplest_permute(b, under.operands[0], order);
  }
  if (node.op == Op::broadcast && under.op == Op::broadcast) {
    return b.broadcast(under.operands[0], node.type.shape);
  }

  const Value view = b.clone(node, node.operands);
  const Type& type = b.type(view);
  if (under.op == Op::literal && node.op != Op::pad) {
    return b.add(Op::literal, {}, under.attributes, type);
  }
  if (node.op == Op::permute && under.op == Op::broadcast) {
    return b.broadcast(simplest_permute(b, under.operands[0], node.ints("order")), type.shape);
  }
  if (node.op == Op::pad && type == under.type &&
      std::ranges::all_of(node.sizes("low"), [](Expr low) { return low == 0; })) {
    return node.operands[0];
  }
  const std::optional<Value> source = same_order_source(b.graph(), view);
  return source ? simplest_reshape(b, *source, type.shape) : view;
}

Value without_repeats(Builder& b, Value value) {
  const Node& node = b[value];
  if (node.op == Op::literal) {
    return b.add(Op::literal, {}, node.attributes, {node.type.dtype, Shape(node.type.rank(), 1)});
  }
  if (node.op == Op::broadcast) return without_repeats(b, node.operands[0]);
  const Value source = look_through_views(b.graph(), value);
  const auto view = strided_view(b.graph(), value, [&](Value v) { return v == source; });
  for (int axis = 0; view && axis < node.type.rank(); ++axis) {
    const bool is_never_empty = node.type.shape[axis].range().min > 0;
    if (view->strides[axis] == 0 && is_never_empty) value = b.slice(value, axis, 0, 1);
  }
  return value;
}

bool varies_by_channel_only(const Graph& graph, Value value) {
  return channel_view(graph, value).has_value();
}

Value channel_vector(Builder& b, Value value) {
  const std::optional<StridedView> view = channel_view(b.graph(), value);
  if (!view) fail("%{} is no vector of channels", value);
  const Expr channels = b.shape(value).back();
  const Value flat = b.reshape(view->base, {b.type(view->base).elements()});
  const Expr length = view->strides.back() == 0 ? 1 : channels;
  return b.broadcast(b.slice(flat, 0, view->offset, length), {channels});
}

}  // namespace cupola
