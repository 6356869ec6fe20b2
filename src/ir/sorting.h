#pragma once

// What the compiler reads from a sort.

#include "ir/graph.h"

namespace cupola {

/// The consecutive ranks that a sort gives of each row.
struct Ranks {
  Expr first, count;

  static Ranks of(const Graph& graph, const Node& sort) {
    if (!sort.attributes.contains("ranks")) return {0, graph[sort.operands[0]].type.shape.back()};
    return {sort.sizes("ranks").at(0), sort.sizes("ranks").at(1)};
  }
};

/// Whether `node` gathers the keys of a sort, its last operand, into their order. A kernel that
/// sorts has those at hand.
inline bool gathers_sorted_keys(const Graph& graph, const Node& node) {
  if (node.op != Op::gather) return false;
  const Node& sort = graph[node.operands.back()];
  if (sort.op != Op::sort || sort.operands[0] != node.operands[0]) return false;
  for (int axis = 0; axis + 1 < sort.type.rank(); ++axis) {
    const Node& index = graph[node.operands[axis + 1]];
    if (index.op != Op::iota || index.integer("axis") != axis) return false;
  }
  return true;
}

}  // namespace cupola
