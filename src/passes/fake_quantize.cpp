// python/cupola/verify/simulation.py has the same arithmetic in PyTorch, for `verify`.

#include "passes/fake_quantize.h"

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Keeps the reciprocal of a scale finite where all that it scales is zero.
constexpr double kLeastScale = 0x1p-100, kLeastHalfScale = 0x1p-24;
constexpr double kGreatestNibble = 15;

double greatest(DType narrow) { return is_fp8(narrow) ? 448 : 127; }

class FakeQuantizer {
 public:
  explicit FakeQuantizer(Builder& builder) : b_(builder) {}

  /// A fixed scale would clip an infinity to a plausible number.
  Value without_infinities(Value x) {
    const Value is_infinite = with(Op::eq, b_.add(Op::abs, {x}), INFINITY);
    return b_.add(Op::where, {is_infinite, b_.literal(NAN, b_.type(x)), x});
  }

  Value activations(Value x, const Rounding& rounding) {
    const auto& [value, axis, narrow, fixed, smoothing, weights, group, mean, is_table] = rounding;
    const std::optional<Value> divisor = along(smoothing, x, axis);
    Value wide = b_.cast(x, DType::f32), result;
    if (narrow && fixed) {
      const Value step = divisor ? with(Op::mul, *divisor, *fixed) : *fixed;
      result = with(Op::mul, rounded(wide, step, *narrow), weights ? *fixed : step);
    } else {
      result = wide = divisor ? with(Op::mul, wide, reciprocal(*divisor)) : wide;
      if (narrow) {
        const Value scale = scale_for(wide, {axis}, *narrow);
        result = with(Op::mul, rounded(wide, scale, *narrow), scale);
      }
    }
    result = b_.cast(result, b_.dtype(x));
    // FP8 holds a NaN, and a row's scale passes one on.
    if (!narrow || !fixed || is_fp8(*narrow)) return result;
    return b_.add(Op::where, {b_.add(Op::ne, {x, x}), x, result});
  }

  /// `w` is a layer's second operand.
  Value weights(Value w, const Rounding& rounding) {
    const Value smooth = smoothed(w, rounding);
    if (rounding.weights == DType::u8) return in_four_bits(smooth, rounding.group, b_.dtype(w));
    const Value scale = scale_for(smooth, depth_axes(w), *rounding.weights);
    const Value whole = rounded(b_.cast(smooth, DType::f32), scale, *rounding.weights);
    return b_.cast(with(Op::mul, whole, scale), b_.dtype(w));
  }

  /// A stack of matrices, as one with the rows of them all.
  Value experts(Value stack, const Rounding& rounding) {
    const Shape& shape = b_.shape(stack);
    return b_.reshape(weights(b_.reshape(stack, {shape[0] * shape[1], shape[2]}), rounding), shape);
  }

  Value table(Value w, const Rounding& rounding) {
    const Value smooth = weights(w, rounding);
    if (!rounding.smoothing) return smooth;
    return with(Op::mul, smooth, b_.cast(reciprocal(*rounding.smoothing), b_.dtype(w)));
  }

  /// What a layer loses on average by reading `rounded` for `w`: a float32 vector.
  Value shortfall(Value w, Value rounded, const Rounding& rounding) {
    const Value errors =
        b_.add(Op::sub, {b_.cast(smoothed(w, rounding), DType::f32), b_.cast(rounded, DType::f32)});
    const Value terms = with(Op::mul, errors, rounding.mean.value());
    return b_.reshape(b_.reduce(Op::add, terms, depth_axes(w)), {b_.shape(w)[0]});
  }

  /// `x` and a float32 vector, added in its own dtype.
  Value shifted(Value x, Value shift) { return with(Op::add, x, b_.cast(shift, b_.dtype(x))); }

 private:
  Value smoothed(Value w, const Rounding& rounding) {
    return rounding.smoothing ? with(Op::mul, b_.cast(w, DType::f32), *rounding.smoothing) : w;
  }

  [[nodiscard]] Ints depth_axes(Value w) const {
    const Ints axes = identity_order(b_.type(w).rank());
    return {axes.begin() + 1, axes.end()};
  }

  Value with(Op op, Value x, Value part) {
    return b_.add(op, {x, b_.broadcast(part, b_.shape(x))});
  }
  Value with(Op op, Value x, double number) {
    return b_.add(op, {x, b_.literal(number, b_.type(x))});
  }
  Value reciprocal(Value x) { return b_.add(Op::div, {b_.literal(1, b_.type(x)), x}); }

  /// A vector, turned to go with `axis` of `x`.
  std::optional<Value> along(std::optional<Value> vector, Value x, int axis) {
    if (!vector) return std::nullopt;
    Shape shape(b_.type(x).rank(), 1);
    shape[axis] = b_.shape(x)[axis];
    return b_.reshape(*vector, shape);
  }

  Value scale_for(Value x, const Ints& axes, DType narrow) {
    const Value peak = b_.cast(b_.reduce(Op::max, b_.add(Op::abs, {x}), axes), DType::f32);
    return with(Op::max, with(Op::mul, peak, 1 / greatest(narrow)), kLeastScale);
  }

  /// How many steps each element of `wide` is, as floats that `narrow` holds.
  Value rounded(Value wide, Value step, DType narrow) {
    const Value scaled = with(Op::mul, wide, reciprocal(step));
    return b_.cast(b_.add(Op::quantize, {scaled}, {}, {.dtype = narrow}), DType::f32);
  }

  /// The scales and zero points are stored in `dtype`, as there are many.
  Value in_four_bits(Value w, int64_t group, DType dtype) {
    const Shape shape = b_.shape(w);
    const Value groups = b_.reshape(w, {shape[0], shape[1] / group, group});
    const auto extreme = [&](Op op) {
      return with(op, b_.cast(b_.reduce(op, groups, {2}), DType::f32), 0.0);
    };
    const Value low = extreme(Op::min), span = b_.add(Op::sub, {extreme(Op::max), low});
    const double least = dtype == DType::f16 ? kLeastHalfScale : kLeastScale;
    const Value scale =
        b_.cast(with(Op::max, with(Op::mul, span, 1 / kGreatestNibble), least), dtype);
    const Value inverse = reciprocal(b_.cast(scale, DType::f32));
    const auto steps = [&](Value x) { return b_.add(Op::round, {with(Op::mul, x, inverse)}); };
    const auto clamped = [&](Value x) {
      return with(Op::min, with(Op::max, x, 0.0), kGreatestNibble);
    };
    const Value zero = clamped(steps(b_.add(Op::neg, {low})));
    const Value stored =
        b_.cast(clamped(with(Op::add, steps(b_.cast(groups, DType::f32)), zero)), DType::u8);
    const Value centred = with(Op::sub, b_.cast(stored, dtype), b_.cast(zero, dtype));
    return b_.reshape(with(Op::mul, centred, scale), shape);
  }

  Builder& b_;
};

using Roundings = std::map<Value, Rounding>;

bool is_layer(const Node& node) { return node.op == Op::matmul || node.op == Op::convolution; }

/// The operands whose infinities may still be infinite in `value`. Norms and quantising make NaN of
/// them, and attention is an average of its values.
Values sources_of_infinities(const Graph& graph, const Roundings& roundings, Value value) {
  const Node& node = graph[value];
  const auto found = roundings.find(value);
  if (!is_float(node.type.dtype) || category(node.op) == Category::composite ||
      (found != roundings.end() && found->second.dtype)) {
    return {};
  }
  return node.op == Op::attention ? Values{node.operands[2]} : node.operands;
}

/// For each value, whether its first operand needs its infinities made NaN, as they could come from
/// an input and go to a fixed scale. On the way to integers that is done before the first layer of
/// floats, where carry_nans() has the least to search.
std::vector<bool> needing_guards(const Graph& graph, const Roundings& roundings) {
  std::vector<bool> feeds_integers(graph.size()), exposed(graph.size()), guarded(graph.size());
  for (const auto& [value, rounding] : roundings) {
    if (rounding.scale && rounding.dtype != DType::e4m3)
      feeds_integers[graph[value].operands[0]] = true;
  }
  for (Value value = graph.size() - 1; value >= 0; --value) {
    if (!feeds_integers[value]) continue;
    for (Value source : sources_of_infinities(graph, roundings, value))
      feeds_integers[source] = true;
  }
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    const auto found = roundings.find(value);
    const bool clips = found != roundings.end() && found->second.scale;
    guarded[value] =
        (clips || (is_layer(node) && feeds_integers[value])) && exposed[node.operands[0]];
    Values sources = sources_of_infinities(graph, roundings, value);
    if (guarded[value]) std::erase(sources, node.operands[0]);
    exposed[value] = (node.op == Op::input && is_float(node.type.dtype)) ||
                     std::ranges::any_of(sources, [&](Value source) { return exposed[source]; });
  }
  return guarded;
}

class Rule {
 public:
  Rule(const Graph& graph, const Roundings& roundings)
      : graph_(graph),
        roundings_(roundings),
        users_(users_of(graph)),
        constants_(constants_of(graph)),
        guarded_(needing_guards(graph, roundings)) {}

  Value operator()(Rewriter& b, const Node& node) {
    FakeQuantizer quantizer(b);
    Values operands = node.operands;
    if (guarded_[b.current()]) operands[0] = quantizer.without_infinities(operands[0]);
    if (const auto own = rounding_of(b, b.current())) {
      return own->is_table ? quantizer.table(operands[0], *own)
                           : quantizer.activations(operands[0], *own);
    }
    if (const auto found = shortfalls_.find(b.current()); found != shortfalls_.end()) {
      const Value bias = b.cast(channel_vector(b, operands[1]), DType::f32);
      return quantizer.shifted(operands[0], b.add(Op::add, {bias, found->second}));
    }
    if (!is_layer(node) && node.op != Op::routed) return b.clone(node, operands);

    const auto read = rounding_of(b, look_through_views(graph_, graph_[b.current()].operands[0]));
    if (!read || !read->weights) return b.clone(node, operands);
    operands[1] = node.op == Op::routed ? quantizer.experts(operands[1], *read)
                                        : quantizer.weights(operands[1], *read);
    const Value result = b.clone(node, operands);
    if (!read->mean) return result;
    const Value shortfall = quantizer.shortfall(node.operands[1], operands[1], *read);
    const Values& readers = users_[b.current()];
    if (readers.size() != 1 || !adds_bias(readers[0])) return quantizer.shifted(result, shortfall);
    shortfalls_[readers[0]] = shortfall;
    return result;
  }

 private:
  /// With its parts in the new graph.
  [[nodiscard]] std::optional<Rounding> rounding_of(const Rewriter& b, Value old) const {
    const auto found = roundings_.find(old);
    if (found == roundings_.end()) return std::nullopt;
    Rounding rounding = found->second;
    for (std::optional<Value>* part : {&rounding.scale, &rounding.smoothing, &rounding.mean}) {
      if (part->has_value()) *part = b.mapped(part->value());
    }
    return rounding;
  }

  [[nodiscard]] bool adds_bias(Value reader) const {
    if (reader == kResult || graph_[reader].op != Op::add) return false;
    const Value other = graph_[reader].operands[1];
    return constants_[look_through_views(graph_, other)] && varies_by_channel_only(graph_, other);
  }

  const Graph& graph_;
  const Roundings& roundings_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_, guarded_;
  std::map<Value, Value> shortfalls_;  ///< By the old node that adds the layer's bias.
};

}  // namespace

Graph fake_quantize(const Graph& graph, const std::vector<Rounding>& roundings) {
  Roundings by_value;
  for (const Rounding& rounding : roundings) by_value.emplace(rounding.value, rounding);
  return rewrite(graph, Rule(graph, by_value));
}

}  // namespace cupola
