#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/narrow_weights.h"

namespace cupola {
namespace {

/// The least and the greatest value that a `quantize` can give.
std::pair<double, double> bounds_of(const Graph& graph, const Node& quantize) {
  Value x = quantize.operands[0];
  const auto bound = [&](Op op, double otherwise) {
    const Node& node = graph[x];
    if (node.op != op || graph[node.operands[1]].op != Op::literal) return otherwise;
    x = node.operands[0];
    return graph[node.operands[1]].real("value");
  };
  const double high = bound(Op::min, 255);
  return {bound(Op::max, quantize.type.dtype == DType::u8 ? 0 : -128), high};
}

/// Whether the constant integers `stored` fit four bits of their signedness.
bool fit_four_bits(Rewriter& b, const PassContext& context, Value stored) {
  const double least = b.dtype(stored) == DType::i8 ? -8 : 0, most = least + 15;
  const Value source = look_through_views(b.graph(), stored);
  if (b[source].op == Op::quantize) {
    const auto [low, high] = bounds_of(b.graph(), b[source]);
    return least <= std::min(low, high) && high <= most;
  }
  const auto fit = [&](Value x) {
    return b.add(Op::bit_and, {b.add(Op::le, {b.literal(least, b.type(x)), x}),
                               b.add(Op::le, {x, b.literal(most, b.type(x))})});
  };
  // One row tells most weights of eight bits, and saves reading the rest.
  const Value row = fit(b.slice(stored, 0, 0, 1));
  const Value all = b.reduce(Op::bit_and, row, identity_order(b.type(row).rank()));
  return context.holds(extract(b.graph(), {all}, [](Value) { return false; }).graph) &&
         assume(b, context, fit(stored));
}

/// `stored`, read from two to a byte if they fit.
Value packed(Rewriter& b, const PassContext& context, Value stored) {
  const Type& type = b.type(stored);
  const Expr held = b.type(look_through_views(b.graph(), stored)).elements();
  const bool gains = is_int8(type.dtype) && is_multiple(type.shape.back(), 2) &&
                     is_less(type.elements(), held * 2);
  if (!gains || !fit_four_bits(b, context, stored)) return stored;
  return b.add(Op::nibbles, {pack_nibbles(b, stored)});
}

/// The constant `weights`, made anew in each call if that takes less memory.
Value unpacked(Rewriter& b, const PassContext& context, Value weights) {
  std::optional<Dequantized> found = as_dequantized_weights(b, weights);
  if (!found) return weights;
  // In a product of weights and a mask of bytes, the weights would pass for a scale.
  const auto is_large = [&](Value part) {
    const Node& source = b[look_through_views(b.graph(), part)];
    return source.op != Op::literal &&
           is_less(b.type(weights).elements(), source.type.elements() * 2);
  };
  if (std::ranges::any_of(found->parts(), is_large)) return weights;
  found->stored = packed(b, context, found->stored);
  return dequantize(b, *found, Op::unpack, b.dtype(weights));
}

}  // namespace

Graph keep_weights_narrow(const Graph& graph, const PassContext& context) {
  const std::vector<bool> constants = constants_of(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const bool is_layer =
        node.op == Op::matmul || node.op == Op::convolution || node.op == Op::routed;
    if ((!is_layer && node.op != Op::gather) || constants[b.current()]) return std::nullopt;
    Values operands = node.operands;
    for (int i = 0; i < (is_layer ? 2 : 1); ++i) {
      if (constants[graph[b.current()].operands[i]])
        operands[i] = unpacked(b, context, operands[i]);
    }
    return b.clone(node, operands);
  });
}

}  // namespace cupola
