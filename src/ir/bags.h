#pragma once

// The operands of a `bag`, by table.

#include "ir/graph.h"

namespace cupola {

struct BagTable {
  Value rows, ids, offsets;
  std::optional<Value> weights;
  Expr skipped;  ///< The id that counts for nothing, or -1.
};

inline std::vector<BagTable> tables_of(const Node& bag) {
  const Shape& skipped = bag.sizes("skipped");
  const size_t each = bag.operands.size() / skipped.size();
  std::vector<BagTable> tables;
  for (size_t i = 0; i < skipped.size(); ++i) {
    const Value* own = &bag.operands[i * each];
    tables.push_back(
        {own[0], own[1], own[2], each > 3 ? std::optional(own[3]) : std::nullopt, skipped[i]});
  }
  return tables;
}

}  // namespace cupola
