#include "ir/builder.h"

#include <numeric>

namespace cupola {

Value Builder::add(Op op, Values operands, Attributes attributes, Type type) {
  return graph_->add({op, std::move(operands), std::move(attributes), std::move(type), origin});
}

Value Builder::clone(const Node& node, Values operands) {
  return add(node.op, std::move(operands), node.attributes, node.type);
}

Value Builder::input(Type type) {
  return add(Op::input, {}, {{"index", std::ssize(graph_->inputs)}}, std::move(type));
}

Value Builder::literal(double value, Type type) {
  const Attribute held =
      is_float(type.dtype) ? Attribute(value) : Attribute(static_cast<int64_t>(value));
  return add(Op::literal, {}, {{"value", held}}, std::move(type));
}

Value Builder::cast(Value x, DType dtype) {
  return dtype == this->dtype(x) ? x : add(Op::cast, {x}, {}, {.dtype = dtype});
}

Value Builder::reshape(Value x, Shape shape) {
  return shape == this->shape(x) ? x : add(Op::reshape, {x}, {}, {.shape = std::move(shape)});
}

Value Builder::permute(Value x, const Ints& order) {
  if (order == identity_order(type(x).rank())) return x;
  return add(Op::permute, {x}, {{"order", to_shape(order)}});
}

Value Builder::transpose(Value x) {
  Ints order = identity_order(type(x).rank());
  std::swap(order[order.size() - 2], order.back());
  return permute(x, order);
}

Value Builder::broadcast(Value x, const Shape& shape) {
  Shape ranked = this->shape(x);
  ranked.insert(ranked.begin(), shape.size() - ranked.size(), 1);
  x = reshape(x, ranked);
  return ranked == shape ? x : add(Op::broadcast, {x}, {}, {.shape = shape});
}

Value Builder::slice(Value x, int axis, Expr start, Expr length) {
  Shape sizes = shape(x), starts(sizes.size());
  if (sizes[axis] == length) return x;
  sizes[axis] = length;
  starts[axis] = start;
  return add(Op::slice, {x}, {{"starts", starts}, {"steps", Shape(sizes.size(), 1)}},
             {.shape = sizes});
}

Value Builder::pad(Value x, const Shape& shape) {
  if (shape == this->shape(x)) return x;
  return add(Op::pad, {x}, {{"low", Shape(shape.size())}}, {.shape = shape});
}

Value Builder::concat(Values parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : add(Op::concat, std::move(parts), {{"axis", axis}});
}

Value Builder::reduce(Op combine, Value x, const Ints& axes) {
  return add(Op::reduce, {x},
             {{"axes", to_shape(axes)}, {"combine", std::string(format_as(combine))}});
}

Ints identity_order(int rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Ints inverse_order(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) inverse[order[axis]] = axis;
  return inverse;
}

}  // namespace cupola
