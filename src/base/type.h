#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/expr.h"
#include "base/files.h"

namespace cupola {

using Shape = std::vector<Expr>;
using Ints = std::vector<int64_t>;

Expr element_count(std::span<const Expr> shape);
Shape dense_strides(std::span<const Expr> shape);
/// Whether `strides` are row-major for `shape`, axes of size 1 aside.
bool is_dense(std::span<const Expr> strides, std::span<const Expr> shape);
Ints evaluate(std::span<const Expr> shape, const Bindings& bindings = {});
inline Shape to_shape(const Ints& sizes) { return {sizes.begin(), sizes.end()}; }

/// `shape` as three axes: those before `axis`, itself, and those after it.
Shape around_axis(std::span<const Expr> shape, size_t axis);

/// A position in row-major order, and its coordinates.
Expr flatten(std::span<const Expr> coordinates, std::span<const Expr> shape);
Shape unflatten(Expr position, std::span<const Expr> shape);

/// What a tensor is. In memory it is always dense and row-major.
struct Type {
  DType dtype = DType::f32;
  Shape shape = {};

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] Expr elements() const { return element_count(shape); }
  [[nodiscard]] Expr bytes() const { return elements() * size_of(dtype); }
  bool operator==(const Type&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Type, dtype, shape)

std::string format_as(const Type& type);

/// A tensor in host memory.
struct HostTensor {
  Type type;
  Bytes bytes;
};

using HostTensors = std::map<std::string, HostTensor>;

}  // namespace cupola
