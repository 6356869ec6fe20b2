#pragma once

// What the back ends need to know of a `fourier` node.

#include "ir/builder.h"

namespace cupola {

enum class Transform : uint8_t { forward, inverse, from_real, to_real };

std::string_view format_as(Transform transform);
/// Throws Error for an unknown name.
Transform parse_transform(std::string_view name);

struct Fourier {
  Fourier(const Graph& graph, const Node& node);

  [[nodiscard]] bool takes_complex() const { return transform != Transform::from_real; }
  [[nodiscard]] bool gives_complex() const { return transform != Transform::to_real; }

  Transform transform;
  Ints axes;
  /// In numbers, whether those are real or complex, and with a real axis at its whole length.
  Shape shape;
};

/// Adds transforms of one axis each. Each takes the one before it, and the last equals `fourier`.
Values axis_by_axis(Builder& b, Value fourier);

}  // namespace cupola
