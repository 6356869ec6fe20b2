#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {

Graph drop_idle_masks(const Graph& graph, const PassContext& context) {
  const std::vector<bool> constants = constants_of(graph);
  std::map<Value, bool> is_idle;  // Layers share their mask.

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::attention || node.operands.size() < 4) return std::nullopt;
    const Value old = look_through(graph, graph[b.current()].operands[3], [](const Node& view) {
      return view.op == Op::broadcast || view.op == Op::reshape;
    });
    if (!constants[old]) return std::nullopt;

    if (!is_idle.contains(old)) {
      Value keeps = b.mapped(old);
      if (is_float(b.dtype(keeps))) keeps = b.add(Op::eq, {keeps, b.literal(0, b.type(keeps))});
      const Value condition =
          b.reshape(b.reduce(Op::bit_and, keeps, identity_order(b.type(keeps).rank())), {});
      is_idle[old] =
          context.holds(extract(b.graph(), {condition}, [](Value) { return false; }).graph);
      if (is_idle[old]) b.assume(condition);
    }
    if (!is_idle[old]) return std::nullopt;
    return b.clone(node, {node.operands.begin(), node.operands.begin() + 3});
  });
}

}  // namespace cupola
