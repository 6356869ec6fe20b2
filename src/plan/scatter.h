#pragma once

// The steps of a region whose anchor is a scatter, on any back end.

#include "plan/emitter.h"

namespace cupola {

/// Fills the result with the scatter's first operand. The linker drops this step if the two are
/// the same memory.
void copy_base(const Backend& backend, const Problem& problem, Emitter& emitter);

/// Then writes the updates, with a generic step.
void apply_updates(const Backend& backend, const Problem& problem, Emitter& emitter);

}  // namespace cupola
