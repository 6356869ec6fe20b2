#pragma once

#include "plan/emitter.h"

namespace cupola::cuda {

/// The axes that a scatter's updates have in common with its result.
struct SharedAxes {
  /// Along so many of the first, an update keeps its coordinates.
  int kept = 0;
  /// Along so many of the first and of the last it does, and they have no say in where else it
  /// goes.
  int first = 0, last = 0;

  SharedAxes(const Node& scatter, const Emitter& emitter);

  /// As [outer, between, inner].
  [[nodiscard]] Shape group(std::span<const Expr> shape) const {
    return {element_count(shape.first(first)),
            element_count(shape.subspan(first, shape.size() - first - last)),
            element_count(shape.last(last))};
  }
};

}  // namespace cupola::cuda
