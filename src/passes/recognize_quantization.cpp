#include <cmath>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"

namespace cupola {
namespace {

struct Bounds {
  double low, high;

  static Bounds of(DType narrow) {
    return narrow == DType::u8 ? Bounds{0, 255} : Bounds{-128, 127};
  }
  [[nodiscard]] bool contains(const Bounds& other) const {
    return low <= other.low && other.high <= high;
  }
};

/// round(real) + zero, clamped to whole bounds.
struct Rounding {
  Value real;
  std::optional<Value> zero;
  Bounds bounds;
};

/// The number throughout `value`, if it is a whole one that every float holds.
std::optional<double> small_integer(const Graph& graph, Value value) {
  const Node& node = graph[value];
  std::optional<double> number;
  if (node.op == Op::literal) {
    number = std::visit([](auto scalar) { return static_cast<double>(scalar); }, node.scalar());
  } else if (node.op == Op::cast || is_unpadded_view(node)) {
    number = small_integer(graph, node.operands[0]);
  }
  const DType dtype = node.type.dtype;
  if (is_fp8(dtype)) return std::nullopt;
  const Bounds held = is_int8(dtype) ? Bounds::of(dtype) : Bounds{-256, 256};
  const bool is_kept = number && dtype != DType::boolean && *number == std::round(*number) &&
                       held.contains({*number, *number});
  return is_kept ? number : std::nullopt;
}

/// What `value` clamps to the finite numbers of an FP8 dtype, if it does.
std::optional<Value> clamped_to(DType fp8, const Graph& graph, Value value) {
  const double greatest = greatest_of(fp8);
  const auto under = [&](Value x, Op op, double bound) {
    const Node& node = graph[x];
    const bool clamps = node.op == op && graph[node.operands[1]].is_literal(bound);
    return clamps ? std::optional(node.operands[0]) : std::nullopt;
  };
  // Where a cast gives NaN for what is out of range, the front end selects that before it.
  if (const Node& node = graph[value]; node.op == Op::where) {
    const Node& test = graph[node.operands[0]];
    value = node.operands[2];
    if (test.op != Op::lt) return std::nullopt;
    const Node &limit = graph[test.operands[0]], &size = graph[test.operands[1]];
    const bool is_idle = limit.op == Op::literal && is_float(limit.type.dtype) &&
                         limit.real("value") >= greatest && size.op == Op::abs &&
                         size.operands[0] == value;
    if (!is_idle) return std::nullopt;
  }
  const std::optional<Value> above = under(value, Op::min, greatest);
  return above ? under(*above, Op::max, -greatest) : std::nullopt;
}

class Recognizer {
 public:
  Recognizer(const Graph& graph, const PassContext& context)
      : graph_(graph), context_(context), constants_(constants_of(graph)) {}

  std::optional<Value> operator()(Rewriter& b, const Node& node) {
    if (node.op == Op::quantize && is_int8(node.type.dtype) && !constants_[b.current()]) {
      return b.clone(node, {without_clamps(b, node.operands[0], Bounds::of(node.type.dtype))});
    }
    if (node.op == Op::sub && widens(b.graph(), b[node.operands[0]])) return dequantize(b, node);
    if (is_fp8(node.type.dtype)) return saturated(b, graph_[b.current()]);
    if (node.op != Op::cast || !is_int8(node.type.dtype)) return std::nullopt;
    const std::optional<Rounding> rounding = find_rounding(b, graph_[b.current()]);
    if (!rounding) return std::nullopt;
    const Value result = quantize(b, *rounding, node.type.dtype);
    roundings_.emplace(result, *rounding);
    return result;
  }

 private:
  /// Of a value of the old graph. A symmetric scheme often keeps a tensor of zero points.
  bool is_zero(Rewriter& b, Value old) {
    if (const auto number = small_integer(graph_, old)) return *number == 0;
    const Value source = look_through_views(graph_, old);
    if (!constants_[source]) return false;
    const Value points = b.mapped(source);
    if (!zeros_.contains(source)) {
      zeros_[source] = assume(b, context_, b.add(Op::eq, {points, b.literal(0, b.type(points))}));
    }
    return zeros_[source];
  }

  /// The new value of `scaled`, or of an earlier product of the same tensor by an equal constant.
  /// Some toolkits give each layer a scale of its own for an input that they share.
  Value shared(Rewriter& b, Value scaled) {
    const Node& product = graph_[scaled];
    const Value own = b.mapped(scaled);
    if (product.op != Op::mul || constants_[scaled]) return own;
    const Value source = look_through(graph_, product.operands[1], is_unpadded_view);
    if (!constants_[source] || graph_[source].op == Op::literal ||
        graph_[source].type.elements() != 1) {
      return own;
    }
    const auto scale_of = [&](Value each) { return compact(b, b[each].operands[1]); };
    const Value first = first_scalings_.try_emplace(product.operands[0], own).first->second;
    const bool is_equal =
        first == own || assume(b, context_, b.add(Op::eq, {scale_of(first), scale_of(own)}));
    return is_equal ? first : own;
  }

  /// A node of the old graph as a `quantize` to FP8, if it saturates.
  std::optional<Value> saturated(Rewriter& b, const Node& node) {
    if (node.op != Op::cast && node.op != Op::quantize) return std::nullopt;
    const DType dtype = node.type.dtype;
    const Value given = node.operands[0];
    const std::optional<Value> real = clamped_to(dtype, graph_, given);
    const bool saturates = real || node.op == Op::quantize || dtype == DType::e4m3;
    if (!saturates || !is_float(graph_[given].type.dtype)) return std::nullopt;
    return b.add(Op::quantize, {shared(b, real.value_or(given))}, {}, {.dtype = dtype});
  }

  /// What a cast of the old graph is given, if that is whole and in range.
  std::optional<Rounding> find_rounding(Rewriter& b, const Node& cast) {
    const Node& upper = graph_[cast.operands[0]];
    if (upper.op != Op::min || graph_[upper.operands[0]].op != Op::max) return std::nullopt;
    const Node& lower = graph_[upper.operands[0]];
    const auto low = small_integer(graph_, lower.operands[1]),
               high = small_integer(graph_, upper.operands[1]);
    if (!low || !high || !Bounds::of(cast.type.dtype).contains({*low, *high})) return std::nullopt;

    const Node& whole = graph_[lower.operands[0]];
    const Node& round = whole.op == Op::add ? graph_[whole.operands[0]] : whole;
    if (round.op != Op::round) return std::nullopt;
    Rounding rounding{shared(b, round.operands[0]), std::nullopt, {*low, *high}};
    if (whole.op != Op::add || is_zero(b, whole.operands[1])) return rounding;
    const Node& points = graph_[look_through_views(graph_, whole.operands[1])];
    const bool is_whole =
        small_integer(graph_, whole.operands[1]) ||
        (points.op == Op::cast && !is_float(graph_[points.operands[0]].type.dtype));
    rounding.zero = b.mapped(whole.operands[1]);
    return is_whole ? std::optional(rounding) : std::nullopt;
  }

  /// Whether a clamp at `limit` before a product by `scale` is no tighter than `bounds` after it.
  bool is_implied(Rewriter& b, Op clamp, double limit, Value scale, const Bounds& bounds) {
    constexpr double kSlack = 0.49;  // That leaves room for the roundings of float32.
    const double bound = clamp == Op::max ? bounds.low + kSlack : bounds.high - kSlack;
    if (b[scale].op == Op::literal) {
      const double factor = b[scale].real("value");
      return factor > 0 && (clamp == Op::max ? limit * factor < bound : limit * factor > bound);
    }
    const Value factor = compact(b, scale);
    if (b.type(factor).elements() != 1 || !constants_of(b.graph())[factor]) return false;
    const auto number = [&](double value) { return b.literal(value, b.type(factor)); };
    const Value at = b.add(Op::mul, {factor, number(limit)});
    const Value is_beyond =
        b.add(Op::lt, clamp == Op::max ? Values{at, number(bound)} : Values{number(bound), at});
    return assume(b, context_, b.add(Op::bit_and, {b.add(Op::lt, {number(0), factor}), is_beyond}));
  }

  /// A product by a scale, less the clamps before it that its own `bounds` repeat. Those of a ReLU
  /// or a ReLU6 most often do.
  Value without_clamps(Rewriter& b, Value scaled, const Bounds& bounds) {
    if (b[scaled].op != Op::mul) return scaled;
    const Value given = b[scaled].operands[0], scale = b[scaled].operands[1];
    const bool is_widened = b[given].op == Op::cast && is_half(b.dtype(b[given].operands[0]));
    const Value clamped = is_widened ? b[given].operands[0] : given;
    // A layer drops a lone ReLU by itself, with no need to assume anything.
    if (b[scale].op != Op::literal && b[clamped].op != Op::min) return scaled;
    const Value bare = look_through(b.graph(), clamped, [&](const Node& node) {
      if (node.op != Op::max && node.op != Op::min) return false;
      const std::optional<double> limit = small_integer(b.graph(), node.operands[1]);
      return limit && (*limit == 0 || !is_half(b.dtype(scaled))) &&
             is_implied(b, node.op, *limit, scale, bounds);
    });
    return bare == clamped ? scaled : b.add(Op::mul, {b.cast(bare, b.dtype(given)), scale});
  }

  Value quantize(Rewriter& b, const Rounding& rounding, DType dtype) {
    const auto& [real, zero, bounds] = rounding;
    const std::optional<double> point = zero ? small_integer(b.graph(), *zero) : 0;
    Value x = point ? without_clamps(b, real, {bounds.low - *point, bounds.high - *point}) : real;
    if (zero) x = b.add(Op::add, {b.add(Op::round, {x}), *zero});
    const auto clamp = [&](Op op, double bound, double anyway) {
      if (bound != anyway) x = b.add(op, {x, b.literal(bound, b.type(x))});
    };
    clamp(Op::max, bounds.low, Bounds::of(dtype).low);
    clamp(Op::min, bounds.high, Bounds::of(dtype).high);
    return b.add(Op::quantize, {x}, {}, {.dtype = dtype});
  }

  /// Does without a zero point where it can. One that is added only to be subtracted again need
  /// not be, if the differences fit eight bits of either signedness.
  std::optional<Value> dequantize(Rewriter& b, const Node& sub) {
    if (is_zero(b, graph_[b.current()].operands[1])) return sub.operands[0];
    const auto found = roundings_.find(b[sub.operands[0]].operands[0]);
    if (found == roundings_.end()) return std::nullopt;
    const auto& [real, zero, bounds] = found->second;
    const std::optional<double> point = small_integer(b.graph(), sub.operands[1]);
    if (!zero || !point || small_integer(b.graph(), *zero) != point) return std::nullopt;
    const Bounds shifted{bounds.low - *point, bounds.high - *point};
    for (DType dtype : {DType::u8, DType::i8}) {
      if (!Bounds::of(dtype).contains(shifted)) continue;
      return b.cast(quantize(b, {real, std::nullopt, shifted}, dtype), sub.type.dtype);
    }
    return std::nullopt;
  }

  const Graph& graph_;
  const PassContext& context_;
  const std::vector<bool> constants_;
  std::map<Value, Value> first_scalings_;  ///< The new value of each old one's first product.
  std::map<Value, bool> zeros_;            ///< By the old graph's values.
  std::map<Value, Rounding> roundings_;    ///< By the new one's.
};

}  // namespace

Graph recognize_quantization(const Graph& graph, const PassContext& context) {
  return rewrite(graph, Recognizer(graph, context));
}

}  // namespace cupola
