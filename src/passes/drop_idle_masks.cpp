#include "passes/masks.h"

namespace cupola {

Graph drop_idle_masks(const Graph& graph, const PassContext& context) {
  Masks masks(graph, context);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::attention || node.operands.size() < 4) return std::nullopt;
    const Masks::Pattern pattern = masks.pattern(b, graph[b.current()].operands[3]);
    if (pattern == Masks::Pattern::other) return std::nullopt;
    Node unmasked = node;
    unmasked.operands.pop_back();
    if (pattern == Masks::Pattern::causal) unmasked.attributes["causal"] = int64_t{1};
    return b.clone(unmasked, unmasked.operands);
  });
}

}  // namespace cupola
