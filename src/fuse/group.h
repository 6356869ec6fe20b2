#pragma once

#include "ir/graph.h"

namespace cupola {

/// Whether a node is so cheap that each region which reads it repeats it: a view, a generated
/// value, or a cast whose result would take more memory than its operand.
bool is_repeated(const Graph& graph, const Node& node);

/// The first node under `value` that is a leaf, or is not repeated.
Value source_of(const Graph& graph, Value value);

/// The value whose memory a scatter, or what a launch has written, could take over.
Value base_of(const Graph& graph, const Node& update);

/// The input that `value` adds a number to, if it is a single integer, as a cache's length is.
std::optional<Value> counter_under(const Graph& graph, Value value);

/// A concat with this many operands is a kernel of its own, which can branch among them.
constexpr size_t kMostParts = 32;

/// Decides what shares a kernel. Each node that is neither a leaf nor repeated is in one group,
/// and a group comes after those that it reads. `stored` values must end up in memory.
std::vector<Values> group(const Graph& graph, const Values& stored);

}  // namespace cupola
