#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A layer with constant weights, times `scale` and plus `shift` for each channel. Both are held
/// in the compute type, so that the folded weights are rounded once.
struct Affine {
  Value layer;
  std::optional<Value> scale, shift;
};

Value combine(Builder& b, Op op, std::optional<Value> so_far, Value vector) {
  return so_far ? b.add(op, {*so_far, vector}) : vector;
}

Value build(Builder& b, const Affine& affine) {
  const Node& layer = b[affine.layer];
  const DType dtype = layer.type.dtype;
  Value result = affine.layer;
  if (affine.scale) {
    const Origin own = std::exchange(b.origin, layer.origin);
    const Value weights = b.cast(layer.operands[1], compute_type(dtype));
    Shape by_row(b.shape(weights).size(), 1);
    by_row[0] = b.shape(weights)[0];
    const Value scale = b.broadcast(b.reshape(*affine.scale, by_row), b.shape(weights));
    result = b.clone(layer, {layer.operands[0], b.cast(b.add(Op::mul, {weights, scale}), dtype)});
    b.origin = own;
  }
  if (!affine.shift) return result;
  return b.add(Op::add, {result, b.broadcast(b.cast(*affine.shift, dtype), layer.type.shape)});
}

}  // namespace

Graph fold_scales(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  std::map<Value, Affine> affines;  // By value in the old graph.

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Values& old = graph[b.current()].operands;
    if (node.op == Op::convolution ||
        (node.op == Op::matmul && b.type(node.operands[1]).rank() == 2)) {
      // Scaling weights that something else reads would store them twice.
      const Value weights = old[1];
      if (!constants[weights] || !is_float(node.type.dtype) || users[weights].size() > 1) {
        return std::nullopt;
      }
      return (affines[b.current()] = {b.clone(node, node.operands)}).layer;
    }
    if (node.op != Op::add && node.op != Op::mul && node.op != Op::cast) return std::nullopt;

    const size_t side = affines.contains(old[0]) ? 0 : old.size() - 1;
    if (!affines.contains(old[side]) || users[old[side]].size() > 1) return std::nullopt;
    Affine affine = affines.at(old[side]);
    // A 16-bit norm does its arithmetic in float32, and folds once it is cast back.
    const DType dtype = b.dtype(affine.layer);
    if (node.type.dtype != dtype && node.type.dtype != compute_type(dtype)) return std::nullopt;
    if (node.op != Op::cast) {
      // A literal costs nothing where it is, and folded it could push small weights out of range.
      const Value source = look_through_views(graph, old[1 - side]);
      if (!constants[source] || graph[source].op == Op::literal ||
          !varies_by_channel_only(graph, old[1 - side])) {
        return std::nullopt;
      }

      const Value given = channel_vector(b, node.operands[1 - side]);
      const Value vector = b.cast(given, compute_type(node.type.dtype));
      if (node.op == Op::mul) affine.scale = combine(b, Op::mul, affine.scale, vector);
      if (node.op == Op::add || affine.shift)
        affine.shift = combine(b, node.op, affine.shift, vector);
    }
    affines[b.current()] = affine;
    return node.type.dtype == dtype ? std::optional(build(b, affine)) : std::nullopt;
  });
}

}  // namespace cupola
