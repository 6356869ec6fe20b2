#pragma once

#include "ir/graph.h"

namespace cupola {

/// The values that an attention rounds its normalised weights to, if it quantises them: from 0 to
/// `top` times `step`.
struct WeightGrid {
  double step;
  int64_t top;

  static std::optional<WeightGrid> of(const Node& attention) {
    if (!attention.attributes.contains("step")) return std::nullopt;
    return WeightGrid{attention.real("step"), attention.integer("top")};
  }

  [[nodiscard]] Node applied_to(Node attention) const {
    attention.attributes["step"] = step;
    attention.attributes["top"] = top;
    return attention;
  }
};

}  // namespace cupola
