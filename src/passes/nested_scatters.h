#pragma once

#include "ir/builder.h"

namespace cupola {

/// A write through a view, as in `cache[layer][:, position] = key`, arrives as a scatter into the
/// view and a second that puts the whole view back. If `outer` is such a second, this makes one
/// scatter of the two, which copies nothing.
std::optional<Value> merge_nested_scatters(Builder& b, const Node& outer);

}  // namespace cupola
