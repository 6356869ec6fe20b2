#pragma once

#include "ir/ops.h"

namespace cupola {

/// Whether a 16-bit operand's rounding can change the result by more than a rounding.
inline bool sees_rounding(Op op) {
  return info(op).typing == Typing::predicate || op == Op::cast || op == Op::quantize ||
         op == Op::rem || op == Op::floor || op == Op::ceil || op == Op::round || op == Op::trunc;
}

}  // namespace cupola
