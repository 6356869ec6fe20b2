#pragma once

// An attention's edit: a graph of its own, which makes scores of the scaled products.

#include "ir/builder.h"
#include "ir/masking.h"

namespace cupola {

/// Appends the nodes of `graph`, on the given `inputs`, and returns its only output.
Value inline_graph(Builder& builder, const Graph& graph, const Values& inputs);

/// The type of the scaled products that an edit reads.
inline const Type& products_type(const Graph& edit) { return edit[edit.inputs[0]].type; }

/// `masking` without its edit, and with what that makes of the scaled `products` as its bias.
Masking with_edit_as_bias(Builder& builder, Masking masking, Value products);

/// Whether `edit` is scalar work, views and gathers on inputs of the types `terms`, after a first
/// that like its output is floats in the shape `scores`, and that it reads element by element.
bool is_valid_edit(const Graph& edit, const Shape& scores, const std::vector<Type>& terms);

/// If `edit` is a soft cap, the greatest magnitude that it gives to anything but a NaN.
std::optional<double> cap_of(const Graph& edit);

}  // namespace cupola
