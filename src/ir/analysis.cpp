#include "ir/analysis.h"

#include <algorithm>
#include <set>

#include "base/check.h"
#include "ir/builder.h"
#include "ir/tangle.h"

namespace cupola {
namespace {

template <class Function>
void for_each_size(const Node& node, Function f) {
  std::ranges::for_each(node.type.shape, f);
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* sizes = std::get_if<Shape>(&attribute)) std::ranges::for_each(*sizes, f);
  }
}

/// A reshape that only moves axes of size 1 keeps the other coordinates apart, even where one may
/// be out of range, as it is in the part of a concatenation that an element does not come from.
Shape reshape_source(const Shape& coordinates, const Shape& shape, const Shape& from) {
  const auto without_ones = [](Shape sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  if (without_ones(shape) != without_ones(from))
    return unflatten(flatten(coordinates, shape), from);
  Shape source;
  size_t axis = 0;
  for (Expr size : from) {
    while (size != 1 && shape[axis] == 1) ++axis;
    source.push_back(size == 1 ? 0 : coordinates[axis++]);
  }
  return source;
}

}  // namespace

std::vector<Values> users_of(const Graph& graph) {
  std::vector<Values> users(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    for (Value operand : graph[value].operands) users[operand].push_back(value);
  }
  for (Value output : graph.outputs) users[output].push_back(kResult);
  for (Value assumption : graph.assumptions) users[assumption].push_back(kResult);
  return users;
}

std::vector<bool> constants_of(const Graph& graph) {
  std::vector<bool> constants;
  for (const Node& node : graph.nodes) {
    // The recipe runs on the CPU, which cannot run a launch.
    bool constant = node.op != Op::input && node.op != Op::unpack && node.op != Op::nibbles &&
                    node.op != Op::launch &&
                    std::ranges::all_of(node.operands, [&](Value v) { return constants[v]; });
    for_each_size(node, [&](Expr size) { constant = constant && size.is_constant(); });
    constants.push_back(constant);
  }
  return constants;
}

Value look_through(const Graph& graph, Value value, const std::function<bool(const Node&)>& skip) {
  while (skip(graph[value])) value = graph[value].operands[0];
  return value;
}

Value look_through_views(const Graph& graph, Value value) {
  return look_through(graph, value, [](const Node& n) { return category(n.op) == Category::view; });
}

Value look_through_reshapes(const Graph& graph, Value value) {
  return look_through(graph, value, [](const Node& node) { return node.op == Op::reshape; });
}

std::vector<Expr> symbols_of(const Graph& graph) {
  std::set<Expr, Expr::Order> symbols;
  for (const Node& node : graph.nodes) {
    for_each_size(
        node, [&](Expr size) { symbols.insert(size.variables().begin(), size.variables().end()); });
  }
  return {symbols.begin(), symbols.end()};
}

Shape view_source(const Graph& graph, const Node& view, const Shape& coordinates) {
  const Shape& from = graph[view.operands[0]].type.shape;
  if (view.op == Op::reshape) return reshape_source(coordinates, view.type.shape, from);
  Shape source(from.size());
  if (view.op == Op::unfold) {
    const size_t spatial = from.size() - 2;
    source.front() = coordinates.front();
    source.back() = coordinates.back();
    for (size_t i = 0; i < spatial; ++i) {
      source[1 + i] = coordinates[1 + i] * view.sizes("strides")[i] +
                      coordinates[1 + spatial + i] * view.sizes("dilations")[i];
    }
    return source;
  }
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const Expr at = coordinates[axis];
    switch (view.op) {
      case Op::permute: source[view.sizes("order")[axis].value()] = at; break;
      case Op::broadcast: source[axis] = from[axis] == 1 ? 0 : at; break;
      case Op::slice:
        source[axis] = view.sizes("starts")[axis] + at * view.sizes("steps")[axis];
        break;
      case Op::pad: source[axis] = at - view.sizes("low")[axis]; break;
      default: fail("{} is not a view", view.op);
    }
  }
  return source;
}

std::optional<StridedView> strided_view(const Graph& graph, Value value,
                                        const std::function<bool(Value)>& is_base) {
  Shape indices;
  for (Expr size : graph[value].type.shape) {
    indices.push_back(Expr::index(fmt::format("axis{}", indices.size()), size));
  }
  Shape coordinates = indices;
  for (int64_t tangle = 1; !is_base(value); value = graph[value].operands[0]) {
    const Node& node = graph[value];
    if (category(node.op) != Category::view || node.op == Op::pad) return std::nullopt;
    tangle *= tangle_of(graph, node);
    // This leaves room for the views that a tactic puts over the model's.
    if (tangle > 8 * kMostTangle) return std::nullopt;
    coordinates = view_source(graph, node, coordinates);
  }
  StridedView view{value, flatten(coordinates, graph[value].type.shape), {}};
  for (Expr index : indices) {
    const std::optional<Expr> stride = stride_along(view.offset, index);
    if (!stride || std::ranges::any_of(indices, [&](Expr i) { return stride->depends_on(i); })) {
      return std::nullopt;
    }
    view.strides.push_back(*stride);
    view.offset = view.offset - index * *stride;
  }
  return view;
}

Expr flop_count(const Graph& graph, const Node& node) {
  const auto shape = [&](int i) { return std::span(graph[node.operands[i]].type.shape); };
  switch (node.op) {
    case Op::routed:
    case Op::matmul: return node.type.elements() * shape(0).back() * 2;
    case Op::convolution: return node.type.elements() * element_count(shape(1).subspan(1)) * 2;
    case Op::recurrence: return element_count(shape(0)) * shape(1).back() * 2;
    case Op::attention:
      return element_count(shape(0).first(3)) * shape(1)[1] * (shape(1)[3] + shape(2)[3]) * 2;
    default: return 0;
  }
}

Subgraph extract(const Graph& graph, const Values& roots, const std::function<bool(Value)>& is_leaf,
                 const std::map<Value, Value>& replacements) {
  Subgraph result;
  Builder builder(result.graph);
  std::map<Value, Value> copies;
  std::set<Value> being_replaced;  // A replacement may itself be a view of what it replaces.
  const auto copy = [&](auto& self, Value value) -> Value {
    if (const auto found = copies.find(value); found != copies.end()) return found->second;
    if (replacements.contains(value) && being_replaced.insert(value).second) {
      return copies[value] = self(self, replacements.at(value));
    }
    const Node& node = graph[value];
    if (is_leaf(value)) {
      builder.origin = {};
      result.leaves.push_back(value);
      return copies[value] = builder.input(node.type);
    }
    Values operands;
    for (Value operand : node.operands) operands.push_back(self(self, operand));
    builder.origin = node.origin;
    return copies[value] = builder.clone(node, std::move(operands));
  };
  for (Value root : roots) result.graph.outputs.push_back(copy(copy, root));
  return result;
}

}  // namespace cupola
