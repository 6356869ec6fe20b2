#pragma once

// Tensors as Hopper's copy engine fetches them for the templates.

#include "cuda/jit/functor.h"
#include "cuda/tactics/factors.h"

namespace cupola::cuda {

/// Where `value` lies, if the copy engine can read it there.
std::optional<Emitter::Strided> copyable_view(Emitter& emitter, Value value);

/// A map with four axes of a tensor with up to four. `box` and `steps` are for its last few.
std::string map_boxes(Instantiation& text, const Emitter::Strided& view, const Type& type,
                      const Ints& box, const Ints& steps = {});

/// A map of a Planar's filter, whose box is `step` of (tap and channel) for `columns` columns. Four
/// axes put those in the order of interleave(), so the weights stay as they lie unless they need
/// padding.
std::string map_interleaved(Instantiation& text, Value filter, int64_t step, int columns);

}  // namespace cupola::cuda
