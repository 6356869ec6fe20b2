#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Whole matrices of a stack, picked by ids.
struct Picked {
  Value stack;  ///< [experts, columns, depth]
  Value ids;    ///< A vector.
};

/// If a matmul's `factor` is such matrices in order, with one or several for each of its own.
std::optional<Picked> as_picked(Builder& b, Value factor) {
  const Value source = look_through_views(b.graph(), factor);
  const Node& gather = b[source];
  const int rank = gather.type.rank();
  if (gather.op != Op::gather || gather.operands.size() != 4 || rank < 2) return std::nullopt;
  const Value stack = gather.operands[0];
  const Expr height = b.shape(stack)[1], width = b.shape(stack)[2];
  const Value ids = without_repeats(b, gather.operands[1]);
  for (int axis : {rank - 2, rank - 1}) {
    const Node& index = b[gather.operands[axis - rank + 4]];
    const bool is_whole = index.op == Op::iota && index.integer("axis") == axis &&
                          gather.type.shape[axis] == b.shape(stack)[axis - rank + 3];
    if (!is_whole || b.shape(ids)[axis] != 1) return std::nullopt;
  }
  Shape each = gather.type.shape;
  each[rank - 2] = each[rank - 1] = 1;
  const Value vector = b.reshape(b.broadcast(ids, each), {element_count(each)});

  const auto is_all_in_order = [&](Value value) {
    const auto view = strided_view(b.graph(), value, [&](Value v) { return v == source; });
    return view && view->offset == 0 && is_dense(view->strides, b.shape(value)) &&
           b.type(value).elements() == gather.type.elements();
  };
  const Expr columns = b.shape(factor).end()[-2], depth = b.shape(factor).back();
  if (depth == width && height.is_constant() && is_multiple(columns, height.value()) &&
      is_all_in_order(factor)) {
    return Picked{stack, vector};
  }
  if (depth == height && columns == width && is_all_in_order(b.transpose(factor))) {
    return Picked{b.transpose(stack), vector};
  }
  return std::nullopt;
}

}  // namespace

Graph recognize_routing(const Graph& graph, const PassContext& /*context*/) {
  return rewrite(graph, [](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::matmul || b.dtype(node.operands[0]) != node.type.dtype) return std::nullopt;
    for (int side : {1, 0}) {
      const Value matrices = node.operands[side], rows = node.operands[1 - side];
      const Shape& shape = b.shape(matrices);
      const Expr batches = element_count(std::span(shape).first(shape.size() - 2));
      const Expr depth = shape.back();
      // A product with more rows for each matrix pays for its copy of that.
      if (b.type(rows).elements() != batches * depth) continue;
      const std::optional<Picked> picked = as_picked(b, matrices);
      if (!picked) continue;
      const Expr repeats = shape.end()[-2] / b.shape(picked->stack)[1];
      const Value repeated =
          b.broadcast(b.reshape(rows, {batches, 1, depth}), {batches, repeats, depth});
      const Value input = b.reshape(repeated, {b.shape(picked->ids)[0], depth});
      return b.reshape(b.add(Op::routed, {input, picked->stack, picked->ids}, node.attributes),
                       node.type.shape);
    }
    return std::nullopt;
  });
}

}  // namespace cupola
