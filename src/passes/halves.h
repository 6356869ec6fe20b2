#pragma once

#include "ir/analysis.h"

namespace cupola {

/// Whether `value` is half number `which` of its operand's last axis.
inline bool is_half_of_row(const Graph& graph, Value value, int which) {
  if (value == kResult || graph[value].op != Op::slice || graph[value].type.rank() == 0)
    return false;
  const Node& slice = graph[value];
  Shape whole = slice.type.shape, starts(whole.size());
  starts.back() = whole.back() * which;
  whole.back() = whole.back() * 2;
  return whole == graph[slice.operands[0]].type.shape && slice.sizes("starts") == starts &&
         slice.sizes("steps") == Shape(whole.size(), 1);
}

}  // namespace cupola
