#pragma once

#include "ir/builder.h"

namespace cupola::cuda {

/// What `x` is concatenated from along its last axis, or else `x` alone. There are few enough for a
/// kernel to have a tensor map of each.
Values channel_parts(Builder& builder, Value x);

}  // namespace cupola::cuda
