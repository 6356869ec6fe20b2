#pragma once

// The special forms of a scatter. One that is tried adds no step unless it suits, and says whether
// it did. All but the last expect the result to hold the first operand.

#include "plan/emitter.h"

namespace cupola::cuda {

/// Sorts the updates by where they go, and so keeps their order.
void apply_in_order(Value scatter, const Problem& problem, Emitter& emitter);

/// For many sums into a few integers, which each block takes in shared memory first.
bool try_tally(Value scatter, const Problem& problem, Emitter& emitter);

/// For updates that keep to their lines of a literal. A block makes whole lines in shared memory,
/// so the result is written once and never read.
bool try_in_lines(Value scatter, const Problem& problem, Emitter& emitter);

}  // namespace cupola::cuda
