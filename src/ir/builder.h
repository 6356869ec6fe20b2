#pragma once

#include "ir/graph.h"

namespace cupola {

/// Appends nodes to a graph. A view or a cast that would change nothing returns its operand.
class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(&graph) {}

  const Node& operator[](Value value) const { return (*graph_)[value]; }
  [[nodiscard]] const Graph& graph() const { return *graph_; }
  [[nodiscard]] const Type& type(Value value) const { return (*graph_)[value].type; }
  [[nodiscard]] const Shape& shape(Value value) const { return type(value).shape; }
  [[nodiscard]] DType dtype(Value value) const { return type(value).dtype; }

  Value add(Op op, Values operands, Attributes attributes = {}, Type type = {});
  /// `node`'s op, attributes and declared type, on other operands.
  Value clone(const Node& node, Values operands);

  Value input(Type type);
  Value literal(double value, Type type);
  Value cast(Value x, DType dtype);
  Value reshape(Value x, Shape shape);
  Value permute(Value x, const Ints& order);
  /// Swaps the last two axes.
  Value transpose(Value x);
  /// Adds leading axes as needed.
  Value broadcast(Value x, const Shape& shape);
  Value slice(Value x, int axis, Expr start, Expr length);
  /// Appends zeros along each axis, up to `shape`.
  Value pad(Value x, const Shape& shape);
  Value concat(Values parts, int64_t axis);
  Value reduce(Op combine, Value x, const Ints& axes);

  Origin origin;  ///< Of the nodes added from now on.

 private:
  Graph* graph_;
};

Ints identity_order(int rank);
Ints inverse_order(const Ints& order);

}  // namespace cupola
