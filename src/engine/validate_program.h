#pragma once

#include "runtime/plan.h"

namespace cupola {

/// Checks the indices and types within the scalar programs of a plan from a file, on which the
/// CPU's interpreter relies. Throws Error, with the cause.
void validate_programs(const Plan& plan);

}  // namespace cupola
