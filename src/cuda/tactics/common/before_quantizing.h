#pragma once

#include "ir/analysis.h"
#include "ir/builder.h"

namespace cupola::cuda {

/// The float32 that `narrow` is quantised from, in its shape, if it is. A template that takes those
/// can quantise and pack several with one instruction.
inline std::optional<Value> before_quantizing(Builder& b, Value narrow) {
  const Node& source = b[look_through_reshapes(b.graph(), narrow)];
  if (source.op != Op::quantize || compute_type(b.dtype(source.operands[0])) != DType::f32) {
    return std::nullopt;
  }
  return b.reshape(b.cast(source.operands[0], DType::f32), b.shape(narrow));
}

}  // namespace cupola::cuda
