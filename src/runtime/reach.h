#pragma once

#include "runtime/plan.h"

namespace cupola {

/// The bytes that a step touches, counted from an operand's address.
struct Reach {
  int64_t low = 0, high = 0;
  int64_t alignment = 1;  ///< That it needs of the address.
};

/// One for each operand. They are empty for a kernel, since only its code knows them. Throws
/// Error if the parameters do not fit the operands or each other.
std::vector<Reach> reach_of(const Step& step, const Bindings& sizes);

}  // namespace cupola
