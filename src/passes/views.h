#pragma once

// What several passes know about views.

#include "ir/builder.h"

namespace cupola {

/// Builds the view `node` in its simplest form, merged with the views under it.
Value simplest_view(Builder& builder, const Node& node);
Value simplest_permute(Builder& builder, Value x, const Ints& order);
Value simplest_reshape(Builder& builder, Value x, const Shape& shape);

/// `value` with size 1 on each axis that it is known only to repeat along.
Value without_repeats(Builder& builder, Value value);

/// Whether `value` repeats one vector along all but its last axis.
bool varies_by_channel_only(const Graph& graph, Value value);
/// That vector.
Value channel_vector(Builder& builder, Value value);

}  // namespace cupola
