#pragma once

// Questions about a graph.

#include <functional>

#include "ir/graph.h"

namespace cupola {

/// Stands among a value's users for the graph's outputs and assumptions.
constexpr Value kResult = -1;

/// Whether a region forms around it: it is an anchor or a reduction, and not scalar work or a view.
inline bool is_head(const Node& node) {
  return category(node.op) == Category::anchor || node.op == Op::reduce;
}

/// For each value, its users in order: one entry a use.
std::vector<Values> users_of(const Graph& graph);

/// For each value, whether it is the same in every call: it follows from weights and literals.
std::vector<bool> constants_of(const Graph& graph);

/// Skips the nodes that `skip` accepts, going through first operands.
Value look_through(const Graph& graph, Value value, const std::function<bool(const Node&)>& skip);
Value look_through_views(const Graph& graph, Value value);
Value look_through_reshapes(const Graph& graph, Value value);

/// The graph's symbols, in order of name.
std::vector<Expr> symbols_of(const Graph& graph);

/// The coordinates in its operand that a view reads for `coordinates`. A pad's may lie outside.
Shape view_source(const Graph& graph, const Node& view, const Shape& coordinates);

/// A value as a strided window on a dense one. All in elements; an axis of size 1 has stride 0.
struct StridedView {
  Value base;
  Expr offset;
  Shape strides;
};

/// Composes the views under `value`, down to a value that `is_base` accepts. Fails at any other
/// op, and where the composition is not strided.
std::optional<StridedView> strided_view(const Graph& graph, Value value,
                                        const std::function<bool(Value)>& is_base);

/// The arithmetic of a matmul, convolution or attention; zero for other ops.
Expr flop_count(const Graph& graph, const Node& node);

/// The part of a graph that computes `roots`, as a graph of its own.
struct Subgraph {
  Graph graph;
  Values leaves;  ///< The original's value for each input, in order of first use.
};

/// `is_leaf` values become inputs, and each key of `replacements` is read as its value.
Subgraph extract(const Graph& graph, const Values& roots, const std::function<bool(Value)>& is_leaf,
                 const std::map<Value, Value>& replacements = {});

}  // namespace cupola
