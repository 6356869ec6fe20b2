#pragma once

#include "plan/emitter.h"

namespace cupola::cpu {

/// Adds the step for a matmul of floats.
void multiply(Emitter& emitter, Value anchor);

}  // namespace cupola::cpu
