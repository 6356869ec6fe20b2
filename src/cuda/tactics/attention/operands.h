#pragma once

// Where an attention's kernels read its operands, and how those are passed.

#include "cuda/jit/functor.h"
#include "cuda/tactics/attention/tiling.h"

namespace cupola::cuda {

/// Queries, keys or values, with their rows as `form` needs them.
Emitter::Strided place_heads(Value value, AttentionTiling::Form form, Emitter& emitter);

/// A mask that has to be computed is so before it is broadcast, when it is far smaller.
Emitter::Strided place_mask(Value value, Emitter& emitter);
MaskLayout layout_of(const Emitter::Strided& mask, const Type& type);

/// A pointer, and the strides of the first `axes` axes.
std::string pass_tensor(Instantiation& text, const Emitter::Strided& tensor, std::string_view type,
                        int axes);
std::string spell(double value);

}  // namespace cupola::cuda
