#include <unordered_map>

#include "base/check.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {

Graph merge_equal_values(const Graph& graph, const PassContext& /*context*/) {
  std::unordered_map<std::string, Value> known;  // By text, which tells -0 from 0.
  return rewrite(graph, [&](Rewriter& b, const Node& node) {
    const auto [entry, is_new] = known.try_emplace(format_as(node));
    if (is_new) entry->second = b.clone(node, node.operands);
    return entry->second;
  });
}

}  // namespace cupola
