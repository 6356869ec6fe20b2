#pragma once

// Rotary embeddings, as models write them: the two halves of a head, or of each pair of its
// elements, go through scalar work and are concatenated again.

#include "ir/graph.h"

namespace cupola {

struct Rotation {
  Value source;  ///< What is halved, along its last axis.
  Value concat;
};

std::vector<Rotation> find_rotations(const Graph& graph);

/// What `value` is a slice, a reshape or a norm of, or scalar work on with only broadcast operands.
std::optional<Value> heads_under(const Graph& graph, Value value);

/// For each value, whether such steps lead to it from the source of a rotation.
std::vector<bool> ahead_of_rotations(const Graph& graph);

/// Takes one norm of two sequences that are concatenated and then rotated, as text and an image are
/// in joint attention.
Graph concatenate_before_norms(const Graph& graph);

/// Does once, for all their heads, what is alike in two of the `rotations` whose sources follow
/// from adjacent slices of one tensor, as the queries and keys of a merged projection do.
Graph join_rotations(const Graph& graph, const std::vector<Rotation>& rotations);

/// The axis of a rotation's source that counts its heads.
int head_axis(const Graph& graph, const Rotation& rotation);

/// The end of the scalar work that is all that reads `value`. With `takes_concat`, that may go on
/// through the concatenation that ends a partial rotation.
Value end_of_work(const Graph& graph, const std::vector<Values>& users, Value value,
                  bool takes_concat);

}  // namespace cupola
