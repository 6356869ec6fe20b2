#include <cmath>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A layer with constant weights, and the constants for each channel that its result is multiplied
/// by or added to, in turn. Values of the old graph.
struct Chain {
  Value layer;
  std::vector<std::pair<Op, Value>> steps = {};
};

/// Whether a node is the float sums of a product of narrow values, whose weights can take no scale.
bool is_narrow_layer(const Graph& graph, const Node& node) {
  return node.type.dtype == DType::f32 &&
         multiplies_narrow(graph, node.op == Op::cast ? graph[node.operands[0]] : node);
}

/// The longest chain from each layer, by its last value.
std::map<Value, Chain> find_chains(const Graph& graph) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  const auto is_layer = [&](const Node& node) {
    if (is_narrow_layer(graph, node)) return true;
    if (node.op != Op::convolution && node.op != Op::matmul) return false;
    // Scaling weights that something else reads would store them twice.
    const Value weights = node.operands[1];
    return (node.op == Op::convolution || graph[weights].type.rank() == 2) &&
           is_float(node.type.dtype) && constants[weights] && users[weights].size() == 1;
  };
  // A literal costs nothing where it is.
  const auto is_vector = [&](Value value) {
    const Value source = look_through_views(graph, value);
    return constants[source] && graph[source].op != Op::literal &&
           varies_by_channel_only(graph, value);
  };

  std::map<Value, Chain> chains;
  for (Value layer = 0; layer < graph.size(); ++layer) {
    if (!is_layer(graph[layer])) continue;
    const DType dtype = graph[layer].type.dtype;
    Chain chain{layer};
    for (Value last = layer, end = layer; users[last].size() == 1 && users[last][0] != kResult;) {
      const Node& next = graph[users[last][0]];
      const Value other = next.operands[next.operands[0] == last ? next.operands.size() - 1 : 0];
      if ((next.op == Op::add || next.op == Op::mul) && is_vector(other)) {
        chain.steps.emplace_back(next.op, other);
      } else if (next.op != Op::cast || compute_type(next.type.dtype) != compute_type(dtype) ||
                 (size_of(next.type.dtype) < 4 && next.type.dtype != dtype)) {
        break;
      }
      last = users[last][0];
      // A 16-bit norm does its arithmetic in float32, and folds once it is cast back.
      if (next.type.dtype != dtype) continue;
      chains.erase(std::exchange(end, last));
      chains.emplace(end, chain);
    }
  }
  return chains;
}

/// What a chain comes to. It is held in the compute type, so that the weights are rounded once.
struct Affine {
  Value layer;
  std::optional<Value> scale = {}, shift = {};
  std::optional<Value> own_bias = {};  ///< The part of the shift that the layer itself adds.
};

Affine combine(Rewriter& b, const Graph& graph, const Chain& chain) {
  Affine affine{b.mapped(chain.layer)};
  const DType dtype = b.dtype(affine.layer);
  for (const auto& [op, operand] : chain.steps) {
    const Value vector = b.cast(channel_vector(b, b.mapped(operand)), compute_type(dtype));
    const auto apply = [&](std::optional<Value> so_far) {
      return so_far ? b.add(op, {*so_far, vector}) : vector;
    };
    if (op == Op::add && !affine.scale && !affine.shift && graph[operand].type.dtype == dtype) {
      affine.own_bias = vector;
    }
    if (op == Op::mul && affine.own_bias) affine.own_bias = apply(affine.own_bias);
    if (op == Op::mul) affine.scale = apply(affine.scale);
    if (op == Op::add || affine.shift) affine.shift = apply(affine.shift);
  }
  return affine;
}

/// Whether the folded weights and shift, stored as `dtype`, are as good as the chain.
Value folds_well(Builder& b, const Affine& affine, DType dtype) {
  const Channels before = Channels::of(b, b[affine.layer].operands[1]);
  const Channels after = affine.scale ? before.times(b, *affine.scale) : before;
  const auto both = [&](Value x, Value y) { return b.add(Op::bit_and, {x, y}); };

  // Training leaves some channels dead: their weights have decayed, or their shift is all that
  // counts.
  const double least = least_normal_of(dtype);
  Value is_dead =
      is_within(b, before.norms, 4 * least * std::sqrt(static_cast<double>(before.depth)));
  if (affine.shift) {
    const Value has_shift = b.add(Op::bit_not, {is_within(b, *affine.shift, 16 * least)});
    is_dead = b.add(Op::bit_or, {is_dead, has_shift});
  }
  Value holds = rounds_well(b, after, dtype, is_dead);
  if (!affine.shift) return holds;

  // The product may be stored before it is shifted, and must then be in range too.
  holds = both(holds, is_within(b, *affine.shift, greatest_of(dtype) / 64));
  if (!is_half(dtype)) return holds;
  // Eager adds a layer's own bias before it rounds, and a norm's shift after. Trained norms have
  // shifts of up to 20 times their weights.
  holds = both(holds, is_modest(b, *affine.shift, after, 32));
  return affine.own_bias ? both(holds, is_modest(b, *affine.own_bias, after, 4)) : holds;
}

Value with_vector(Builder& b, Op op, Value x, std::optional<Value> vector) {
  return vector ? b.add(op, {x, b.broadcast(b.cast(*vector, b.dtype(x)), b.shape(x))}) : x;
}

Value scaled_layer(Builder& b, const Node& layer, Value scale) {
  const Origin own = std::exchange(b.origin, layer.origin);
  const Value weights = b.cast(layer.operands[1], b.dtype(scale));
  Shape by_row(b.shape(weights).size(), 1);
  by_row[0] = b.shape(weights)[0];
  const Value scaled = with_vector(b, Op::mul, weights, b.reshape(scale, by_row));
  const Value result = b.clone(layer, {layer.operands[0], b.cast(scaled, layer.type.dtype)});
  b.origin = own;
  return result;
}

}  // namespace

Graph fold_scales(const Graph& graph, const PassContext& context) {
  const std::map<Value, Chain> chains = find_chains(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const auto found = chains.find(b.current());
    if (found == chains.end()) return std::nullopt;
    const Affine affine = combine(b, graph, found->second);
    const DType stored = context.stored_as(node.type.dtype);
    const bool is_exact = !affine.scale && (affine.shift == affine.own_bias || !is_half(stored));

    Value result = affine.layer;
    const bool has_floats = !is_narrow_layer(graph, graph[found->second.layer]);
    if (has_floats && (is_exact || assume(b, context, folds_well(b, affine, stored)))) {
      if (affine.scale) result = scaled_layer(b, b[affine.layer], *affine.scale);
    } else if (has_floats && is_half(stored)) {
      return std::nullopt;  // Each step then stays, with the rounding that it has in eager.
    } else {
      result = with_vector(b, Op::mul, result, affine.scale);
    }
    return with_vector(b, Op::add, result, affine.shift);
  });
}

}  // namespace cupola
