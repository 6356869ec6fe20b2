// Follows each linear layer forward through views, shifts and scalings. At a sum, the layer's input
// is summed instead; at another layer, the two sets of weights are multiplied.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A value as `weights` times `x`, along `axis`, plus `count` times `bias`.
struct LinearMap {
  Value x;  ///< The product is computed in its dtype.
  int axis;
  Value weights;              ///< [outputs, inputs], constant, in float64.
  std::optional<Value> bias;  ///< [outputs], likewise.
  DType dtype;                ///< Of the layer that it began as.
  bool tf32;
  Expr count = 1;
  int64_t terms = 1;  ///< The most rows of the layer that are summed into one of `x`.
  bool is_rewritten = false;
};

/// The time of a multiply-add, where that of 16-bit floats on tensor cores is 1.
int64_t price(DType dtype, bool tf32) {
  if (dtype == DType::f64) return 128;
  return is_half(dtype) ? 1 : tf32 ? 2 : 16;
}

/// If a layer cancels an offset of its input, it lays bare the rounding of whatever came before. In
/// a sum of its results that averages out, by the square root of the terms, but the one rounding of
/// a sum of its inputs does not. These many terms are what float32's extra digits make up for.
constexpr int64_t kFewTerms = 4;
int64_t most_float32_terms(DType layer, bool tf32) {
  if (layer == DType::bf16) return 1 << 16;
  return layer == DType::f16 || tf32 ? 256 : kFewTerms;
}

Shape with_size(Shape shape, int axis, Expr size) {
  shape[axis] = size;
  return shape;
}

Value filled(Builder& b, Expr count, const Type& type) {
  if (count.is_constant()) return b.literal(static_cast<double>(count.value()), type);
  return b.cast(b.add(Op::size, {}, {{"of", Shape{count}}}, {DType::i64, type.shape}), type.dtype);
}

/// Whether `value` is `count` throughout.
bool is_filled(const Graph& graph, Value value, Expr count) {
  const Node& node = graph[look_through(graph, value, [](const Node& n) {
    return n.op == Op::broadcast || n.op == Op::reshape ||
           (n.op == Op::cast && is_float(n.type.dtype) && !is_half(n.type.dtype));
  })];
  if (node.op == Op::size) return node.sizes("of")[0] == count;
  return count.is_constant() && node.is_literal(static_cast<double>(count.value()));
}

Value product(Builder& b, Value x, Value weights, bool tf32 = false) {
  Shape shape = b.shape(x);
  const Value rows = shape.size() > 1 ? x : b.reshape(x, {1, shape[0]});
  shape.back() = b.shape(weights)[0];
  return b.reshape(b.add(Op::matmul, {rows, weights}, {{"tf32", int64_t{tf32}}}), shape);
}

/// The bias with the count multiplied in.
Value whole_bias(Builder& b, const LinearMap& map) {
  const Value bias = map.bias.value();
  return map.count == 1 ? bias : b.add(Op::mul, {bias, filled(b, map.count, b.type(bias))});
}

Value build(Builder& b, const LinearMap& map, DType dtype) {
  const DType own = b.dtype(map.x);
  Ints order = identity_order(b.type(map.x).rank());
  std::rotate(order.begin() + map.axis, order.begin() + map.axis + 1, order.end());
  Value y = product(b, simplest_permute(b, map.x, order), b.cast(map.weights, own), map.tf32);
  if (map.bias) y = b.add(Op::add, {y, b.broadcast(b.cast(whole_bias(b, map), own), b.shape(y))});
  return b.permute(b.cast(y, dtype), inverse_order(order));
}

/// A matmul by a matrix, or a convolution that is no more than that, as a map with no bias.
std::optional<LinearMap> as_layer(Builder& b, const Node& node) {
  const Shape& filter = b.shape(node.operands[1]);
  const Shape matrix{filter.front(), filter.back()};
  const auto all_are = [&](std::string_view name, Expr size) {
    return std::ranges::all_of(node.sizes(name), [&](Expr each) { return each == size; });
  };
  const bool is_plain = node.op == Op::matmul ? filter.size() == 2
                                              : element_count(filter) == element_count(matrix) &&
                                                    node.integer("groups") == 1 &&
                                                    all_are("strides", 1) && all_are("padding", 0);
  if (!is_plain || !is_float(node.type.dtype) || multiplies_narrow(b.graph(), node))
    return std::nullopt;
  const DType dtype = node.type.dtype;
  const Value weights = b.cast(b.reshape(node.operands[1], matrix), DType::f64);
  return LinearMap{node.operands[0],         node.type.rank() - 1, weights, std::nullopt, dtype,
                   node.integer("tf32") != 0};
}

std::optional<LinearMap> viewed(Builder& b, LinearMap map, Node view) {
  const Shape& from = b.shape(view.operands[0]);
  const Shape to = view.type.shape;
  if (view.op == Op::permute) {
    map.axis = static_cast<int>(inverse_order(view.ints("order"))[map.axis]);
  } else if (view.op == Op::reshape) {
    const Shape around = around_axis(from, map.axis);
    map.axis = view.type.rank() - 1;
    while (map.axis >= 0 && around_axis(to, map.axis) != around) --map.axis;
    if (map.axis < 0) return std::nullopt;
  } else if (to[map.axis] != from[map.axis] || view.sizes("steps")[map.axis] != 1) {
    return std::nullopt;
  }
  view.type = {b.dtype(map.x), with_size(to, map.axis, b.shape(map.weights)[1])};
  view.operands = {map.x};
  map.x = simplest_view(b, view);
  return map;
}

/// How many elements go into each result of a sum or a pool, if that is the same for all, and
/// if it keeps the channels along `axis` apart.
std::optional<Expr> terms_of(const Node& sum, const Shape& from, int axis) {
  if (sum.op == Op::reduce) {
    const Ints axes = sum.ints("axes");
    if (std::ranges::count(axes, axis) > 0) return std::nullopt;
    return std::accumulate(axes.begin(), axes.end(), Expr(1),
                           [&](Expr count, int64_t each) { return count * from[each]; });
  }
  const Shape& window = sum.sizes("window");
  for (size_t i = 0; i < window.size(); ++i) {
    const Expr last = (sum.type.shape[i + 1] - 1) * sum.sizes("strides")[i] +
                      (window[i] - 1) * sum.sizes("dilations")[i];
    if (sum.sizes("padding")[i] != 0 || !is_less(last, from[i + 1])) return std::nullopt;
  }
  return axis + 1 == std::ssize(from) ? std::optional(element_count(window)) : std::nullopt;
}

/// The sum is in float32 or float64, and so is the product after it.
std::optional<LinearMap> summed(Builder& b, LinearMap map, Node sum) {
  const Type& from = b.type(sum.operands[0]);
  const std::optional<Expr> terms = terms_of(sum, from.shape, map.axis);
  if (!terms || sum.text("combine") != "add") return std::nullopt;
  constexpr int64_t kMany = 1 << 30;
  map.terms = std::min(kMany, map.terms * std::min(kMany, terms->range().max));
  const DType own = b.dtype(map.x);
  const bool suffices = own != DType::f64 && map.terms <= most_float32_terms(map.dtype, map.tf32);
  const DType wide = suffices ? DType::f32 : DType::f64;
  const int64_t before = price(own, map.tf32);
  map.tf32 &= map.terms <= kFewTerms;
  const int64_t dearness = price(wide, map.tf32) / before;
  const Expr shrinkage = sum.op == Op::reduce ? *terms : from.elements() / sum.type.elements();
  if (shrinkage.range().max < std::max<int64_t>(dearness, 2)) return std::nullopt;

  sum.type = {wide, with_size(sum.type.shape, map.axis, b.shape(map.weights)[1])};
  map.x = b.clone(sum, {b.cast(map.x, wide)});
  map.count = map.count * *terms;
  map.is_rewritten = true;
  return map;
}

/// `map` after `op` with a constant for each channel.
LinearMap with_vector(Builder& b, LinearMap map, Op op, Value vector) {
  vector = b.cast(vector, b.dtype(map.weights));
  if (map.bias) {
    map.bias = b.add(op, {whole_bias(b, map), vector});
  } else if (op == Op::add) {
    map.bias = vector;
  }
  map.count = 1;
  if (op == Op::add) return map;
  const Shape shape = b.shape(map.weights);
  map.weights = b.add(op, {map.weights, b.broadcast(b.reshape(vector, {shape[0], 1}), shape)});
  // Scaled, 16-bit weights might leave their range, so only a merge, which checks, may store them.
  map.is_rewritten &= !is_half(b.dtype(map.x));
  return map;
}

std::optional<LinearMap> merged(Rewriter& b, LinearMap map, const LinearMap& next,
                                const PassContext& context) {
  if (map.axis != next.axis || map.dtype != next.dtype || !map.count.is_constant()) {
    return std::nullopt;
  }
  const DType own = b.dtype(map.x);
  const Expr apart = b.type(map.weights).elements() * price(own, map.tf32) +
                     b.type(next.weights).elements() * price(next.dtype, next.tf32);
  map.tf32 &= next.tf32;
  const Expr together = b.shape(next.weights)[0] * b.shape(map.weights)[1] * price(own, map.tf32);
  if (!is_less(together, apart)) return std::nullopt;

  map.weights = product(b, next.weights, b.transpose(map.weights));
  if (map.bias) map.bias = product(b, whole_bias(b, map), next.weights);
  map.count = 1;
  map.is_rewritten = true;
  if (own == DType::f64) return map;
  const Channels channels = Channels::of(b, map.weights);
  Value holds = rounds_well(b, channels, own);
  if (map.bias) holds = b.add(Op::bit_and, {holds, is_within(b, *map.bias, greatest_of(own))});
  if (map.bias && is_half(own)) {
    holds = b.add(Op::bit_and, {holds, is_modest(b, *map.bias, channels, 4)});
  }
  return assume(b, context, holds) ? std::optional(map) : std::nullopt;
}

/// One walk over a graph.
class Shortener {
 public:
  Shortener(const Graph& graph, const PassContext& context)
      : graph_(graph),
        context_(context),
        users_(users_of(graph)),
        constants_(constants_of(graph)) {}

  std::optional<Value> visit(Rewriter& b, const Node& node) {
    if (constants_[b.current()] || node.operands.empty() || !is_float(node.type.dtype)) {
      return std::nullopt;
    }
    const std::optional<LinearMap> map = follow(b, node);
    if (!map) return std::nullopt;
    if (users_[b.current()].size() == 1) maps_.emplace(b.current(), *map);
    const bool passes_on = node.op == Op::cast || category(node.op) == Category::view;
    if (!map->is_rewritten || passes_on) return std::nullopt;
    has_changed_ = true;
    return build(b, *map, node.type.dtype);
  }

  [[nodiscard]] bool has_changed() const { return has_changed_; }

 private:
  /// The map that `node` is, if any.
  std::optional<LinearMap> follow(Rewriter& b, const Node& node) const {
    const Values& old = graph_[b.current()].operands;
    const bool commutes = node.op == Op::add || node.op == Op::mul;
    const size_t side = commutes && !maps_.contains(old[0]) ? 1 : 0;
    const auto found = maps_.find(old[side]);
    if (node.op == Op::matmul || node.op == Op::convolution) {
      const std::optional<LinearMap> layer = constants_[old[1]] ? as_layer(b, node) : std::nullopt;
      if (!layer || found == maps_.end()) return layer;
      return merged(b, found->second, *layer, context_).value_or(*layer);
    }
    if (found == maps_.end()) return std::nullopt;

    const LinearMap& map = found->second;
    switch (node.op) {
      case Op::permute:
      case Op::reshape:
      case Op::slice: return viewed(b, map, node);
      case Op::reduce:
      case Op::pool: return summed(b, map, node);
      case Op::add:
      case Op::mul:
      case Op::div: return with_operand(b, map, node.op, old[1 - side]);
      case Op::cast:
        // A 16-bit sum widens and narrows again. Any other cast is a rounding that the model wants.
        if (node.type.dtype == map.dtype || node.type.dtype == compute_type(map.dtype)) return map;
        [[fallthrough]];
      default: return std::nullopt;
    }
  }

  std::optional<LinearMap> with_operand(Rewriter& b, LinearMap map, Op op, Value old) const {
    if (op == Op::div && map.count != 1 && is_filled(graph_, old, map.count)) {
      map.x = b.add(Op::div, {map.x, filled(b, std::exchange(map.count, 1), b.type(map.x))});
      return map;
    }
    if (!map.count.is_constant()) return std::nullopt;
    if (graph_[old].op == Op::literal) {
      // A literal is not rounded to 16 bits. One of 0 or infinity does not distribute over a sum.
      const double number = graph_[old].real("value");
      if (!std::isnormal(static_cast<float>(number))) return std::nullopt;
      const Type vector{b.dtype(map.weights), {b.shape(map.weights)[0]}};
      return with_vector(b, map, op, b.literal(number, vector));
    }
    const Value source = look_through_views(graph_, old);
    if (op == Op::div || !constants_[source] || graph_[source].op == Op::literal ||
        map.axis + 1 != graph_[old].type.rank() || !varies_by_channel_only(graph_, old)) {
      return std::nullopt;
    }
    return with_vector(b, map, op, channel_vector(b, b.mapped(old)));
  }

  const Graph& graph_;
  const PassContext& context_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
  std::map<Value, LinearMap> maps_;  ///< For the old graph's values that have one user.
  bool has_changed_ = false;
};

}  // namespace

Graph shorten_linear_maps(const Graph& graph, const PassContext& context) {
  Shortener shortener(graph, context);
  const Graph shorter =
      rewrite(graph, [&](Rewriter& b, const Node& node) { return shortener.visit(b, node); });
  // What is left may now follow another layer closely enough.
  return shortener.has_changed() ? shorten_linear_maps(shorter, context) : shorter;
}

}  // namespace cupola
