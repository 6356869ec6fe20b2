#pragma once

// The steps of a scatter, on any back end.

#include "plan/emitter.h"

namespace cupola {

/// Fills the result of `scatter`, an output, with its first operand. The linker drops this step if
/// the two are the same memory.
void copy_base(Value scatter, const Backend& backend, const Problem& problem, Emitter& emitter);

/// A region's plan without those steps, as it runs in place. None if it has none.
std::optional<Fragment> without_base_copies(Fragment fragment, const Graph& region);

/// Then writes the updates, with a generic step.
void apply_updates(const Backend& backend, const Problem& problem, Emitter& emitter);

}  // namespace cupola
