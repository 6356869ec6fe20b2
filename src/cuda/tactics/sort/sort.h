#pragma once

#include "plan/emitter.h"

namespace cupola::cuda {

/// Adds the steps for `sort`, a value of the emitter's graph, and returns where they leave it.
Operand emit_sort(Value sort, const Problem& problem, Emitter& emitter);

}  // namespace cupola::cuda
