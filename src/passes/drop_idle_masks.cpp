#include "ir/masking.h"
#include "passes/masks.h"

namespace cupola {

Graph drop_idle_masks(const Graph& graph, const PassContext& context) {
  using Kind = Masks::Pattern::Kind;
  Masks masks(graph, context);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::attention || node.operands.size() != 4) return std::nullopt;
    Masking masking = Masking::of(b.graph(), node);
    // The masks of a written attention have been looked at, each by itself.
    if (!masking.is_safe || masking.edit || masking.hides_future ||
        masking.fill != Masking().fill) {
      return std::nullopt;
    }
    const Masks::Pattern pattern = masks.pattern(b, graph[b.current()].operands[3]);
    if (pattern.kind == Kind::other) return std::nullopt;

    Node unmasked = Masking().applied_to(node);
    if (pattern.kind == Kind::causal && masking.mask) {
      unmasked.attributes["causal"] = int64_t{1};
    } else if (pattern.kind == Kind::causal) {
      unmasked = Masking{.hides_future = true, .fill = pattern.added}.applied_to(node);
    }
    return b.clone(unmasked, unmasked.operands);
  });
}

}  // namespace cupola
