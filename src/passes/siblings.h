#pragma once

#include "ir/rewrite.h"

namespace cupola {

/// The new value of a constant, which the old graph may define later than it is now needed.
inline Value copy_constant(Rewriter& b, const Graph& old, Value value) {
  if (value < b.current()) return b.mapped(value);
  Values operands;
  for (Value operand : old[value].operands) operands.push_back(copy_constant(b, old, operand));
  return b.clone(old[value], operands);
}

}  // namespace cupola
