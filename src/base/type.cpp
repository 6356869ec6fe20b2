#include "base/type.h"

#include "base/check.h"

namespace cupola {

Expr element_count(std::span<const Expr> shape) {
  Expr count = 1;
  for (Expr size : shape) count = count * size;
  return count;
}

Shape dense_strides(std::span<const Expr> shape) {
  Shape strides(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    strides[axis] = element_count(shape.subspan(axis + 1));
  }
  return strides;
}

bool is_dense(std::span<const Expr> strides, std::span<const Expr> shape) {
  const Shape dense = dense_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

Ints evaluate(std::span<const Expr> shape, const Bindings& bindings) {
  Ints sizes;
  sizes.reserve(shape.size());
  for (Expr size : shape) sizes.push_back(size.evaluate(bindings));
  return sizes;
}

Shape around_axis(std::span<const Expr> shape, size_t axis) {
  return {element_count(shape.first(axis)), shape[axis], element_count(shape.subspan(axis + 1))};
}

Expr flatten(std::span<const Expr> coordinates, std::span<const Expr> shape) {
  Expr position;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = position * shape[axis] + coordinates[axis];
  }
  return join_digits(position);
}

Shape unflatten(Expr position, std::span<const Expr> shape) {
  Shape coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const bool outermost = element_count(shape.first(axis)) == 1;
    coordinates[axis] = outermost ? position : position % shape[axis];
    position = position / shape[axis];
  }
  return coordinates;
}

std::string format_as(const Type& type) { return fmt::format("{}{}", type.dtype, type.shape); }

}  // namespace cupola
