#pragma once

// Weights of eight or four bits that a product of floats reads, for the tactics that widen them in
// registers.

#include "ir/builder.h"

namespace cupola {

/// A factor [..., N, K] as (stored - zero) * scale + offset.
struct NarrowWeights {
  Value stored;   ///< [..., N, K], of a narrow dtype.
  int bits;       ///< 8, or 4 if `stored` is a view of `nibbles`.
  int64_t group;  ///< How many neighbours along K share the other parts. It divides K.
  /// Floats [..., N, K / group], each in a dtype of its own. They are views that may repeat.
  std::optional<Value> zero, scale, offset;
};

/// It leaves out roundings to 16 bits. Whether the parts are weights is for the caller to ask.
std::optional<NarrowWeights> as_narrow_weights(Builder& b, Value factor);

/// The reverse of `nibbles`, for `i8` or `u8` values that fit four bits and an even last axis. It
/// widens nothing, so an emitter packs weights at load, in whatever order views have put them.
Value pack_nibbles(Builder& b, Value values);

}  // namespace cupola
