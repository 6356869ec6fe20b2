#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/dequantized.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// The constant `weights`, made anew in each call if that takes less memory.
Value unpacked(Builder& b, Value weights) {
  const std::optional<Dequantized> found = as_dequantized_weights(b, weights);
  if (!found) return weights;
  // In a product of weights and a mask of bytes, the weights would pass for a scale.
  const auto is_large = [&](Value part) {
    const Node& source = b[look_through_views(b.graph(), part)];
    return source.op != Op::literal &&
           is_less(b.type(weights).elements(), source.type.elements() * 2);
  };
  if (std::ranges::any_of(found->parts(), is_large)) return weights;
  return dequantize(b, *found, Op::unpack, b.dtype(weights));
}

}  // namespace

Graph keep_weights_narrow(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<bool> constants = constants_of(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const bool is_layer = node.op == Op::matmul || node.op == Op::convolution;
    if ((!is_layer && node.op != Op::gather) || constants[b.current()]) return std::nullopt;
    Values operands = node.operands;
    for (int i = 0; i < (is_layer ? 2 : 1); ++i) {
      if (constants[graph[b.current()].operands[i]]) operands[i] = unpacked(b, operands[i]);
    }
    return b.clone(node, operands);
  });
}

}  // namespace cupola
