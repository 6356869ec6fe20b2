#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"

namespace cupola {
namespace {

/// Whether each window has an element of the image. One that has none gives -inf.
bool has_no_empty_window(const Node& pool) {
  const auto is_one = [](Expr dilation) { return dilation == 1; };
  return std::ranges::all_of(pool.sizes("dilations"), is_one) &&
         std::ranges::equal(pool.sizes("padding"), pool.sizes("window"), is_less);
}

}  // namespace

Graph pool_integers(const Graph& graph, const PassContext& context) {
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::pool || node.text("combine") != "max" || !has_no_empty_window(node)) {
      return std::nullopt;
    }
    std::optional<Dequantized> found = as_dequantized(b, node.operands[0]);
    if (!found || !is_int8(b.dtype(found->stored))) return std::nullopt;
    // The arithmetic keeps the order if it is the same throughout, and no scale is negative.
    const auto is_uniform = [&](Value& part) {
      part = compact(b, part);
      return b.type(part).elements() == 1 && constants_of(b.graph())[part];
    };
    const auto is_positive = [&](Value scale) {
      return assume(b, context, b.add(Op::le, {b.literal(0, b.type(scale)), scale}));
    };
    auto& [stored, zero, scales, offset] = *found;
    if ((zero && !is_uniform(*zero)) || !std::ranges::all_of(scales, is_uniform) ||
        !std::ranges::all_of(scales, is_positive)) {
      return std::nullopt;
    }
    stored = b.clone(node, {stored});
    return dequantize(b, *found, Op::cast, node.type.dtype);
  });
}

}  // namespace cupola
