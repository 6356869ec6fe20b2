#pragma once

// A convolution of an upsampled image as a batch of products, one for each phase: see ir/phases.h.

#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

bool has_phased_factors(const Emitter& emitter, Value anchor);
Factors phased_factors(Emitter& emitter, Value anchor);

/// Which row of the convolution's result a row of a phase is.
std::function<Expr(Expr phase, Expr row)> phased_rows(const Graph& graph, Value anchor);

}  // namespace cupola::cuda
