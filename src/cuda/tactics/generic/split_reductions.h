#pragma once

#include "plan/emitter.h"

namespace cupola::cuda {

/// Runs a region of reductions, or a matmul, with each row cut into `parts`, so that a few long
/// rows can fill the GPU. A reduction takes two kernels, and the order of its sum is still fixed.
void split_reductions(const Problem& problem, int64_t parts, Emitter& emitter);

/// What is reduced, at the usual sizes, as three axes: those before the stretch that is cut into
/// parts, that stretch, and those after it.
Ints around_split(const Problem& problem);

}  // namespace cupola::cuda
