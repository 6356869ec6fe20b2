#pragma once

#include "plan/emitter.h"

namespace cupola::cuda {

/// A scan computes its operand as it reads it, but a transposition needs a kernel of its own.
void store_if_transposed(Value operand, Emitter& emitter);

/// Stores the running totals of `parts`, which is [outer, parts, length, inner], from each part to
/// the next: [outer, parts, inner] of `dtype`.
Operand running_totals(Value parts, Op combine, DType dtype, const Problem& problem,
                       Emitter& emitter);

}  // namespace cupola::cuda
