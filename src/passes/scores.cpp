#include "passes/scores.h"

#include <cmath>

#include "base/half.h"
#include "ir/analysis.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Any score is lost in rounding when this is added to it.
constexpr double kSwampsScore = -1e30;
/// A mask that is scaled by less might no longer remove its keys.
constexpr double kLeastFactor = 1. / 64;

/// The number that `value` has throughout, if it is a literal or a cast of one.
std::optional<double> number_in(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op == Op::literal && is_float(node.type.dtype)) return node.real("value");
  const bool is_exact = node.op == Op::broadcast ||
                        (node.op == Op::cast && compute_type(node.type.dtype) == node.type.dtype);
  return is_exact ? number_in(graph, node.operands[0]) : std::nullopt;
}

double rounded(double number, DType dtype) {
  if (dtype == DType::f16) return static_cast<float>(Float16(static_cast<float>(number)));
  if (dtype == DType::bf16) return static_cast<float>(BFloat16(static_cast<float>(number)));
  return number;
}

/// The operands of `node` that could be the scores.
std::vector<size_t> sides_of(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::add:
    case Op::mul: return {0, 1};
    case Op::div: return {0};
    case Op::where:
      for (size_t side : {1, 2}) {
        if (number_in(graph, node.operands[3 - side]).value_or(0) <= kRemovesKey) return {side};
      }
      return {};
    default: return {};
  }
}

class Search {
 public:
  Search(const Graph& graph, const std::vector<Values>& users, const Type& probabilities)
      : graph_(graph), users_(users), type_(probabilities) {}

  [[nodiscard]] std::optional<Scores> from(Value value, bool has_softmax) const {
    const Node& node = graph_[value];
    const DType dtype = node.type.dtype;
    if (users_[value].size() != 1 || node.type.rank() < 2 ||
        node.type.shape.back() != type_.shape.back() ||
        (dtype != type_.dtype && dtype != compute_type(type_.dtype))) {
      return std::nullopt;
    }
    if (node.op == Op::reshape || node.op == Op::cast) return from(node.operands[0], has_softmax);
    if (!has_softmax) {
      const bool is_over_keys =
          node.op == Op::softmax && node.ints("axes") == Ints{node.type.rank() - 1};
      return is_over_keys ? from(node.operands[0], true) : std::nullopt;
    }
    if (node.op == Op::matmul) return Scores{value};
    for (size_t side : sides_of(graph_, node)) {
      if (std::optional<Scores> scores = from(node.operands[side], true)) {
        scores->edits.push_back({value, side});
        return scores;
      }
    }
    return std::nullopt;
  }

 private:
  const Graph& graph_;
  const std::vector<Values>& users_;
  const Type& type_;
};

/// Gathers biases and masks into one bias, which is never larger than it has to be.
class Bias {
 public:
  explicit Bias(Builder& builder) : b_(builder) {}

  void add(Value term) { value_ = value_ ? apply(Op::add, {wide(*value_), wide(term)}) : term; }

  void scale(double factor) {
    if (value_) value_ = apply(Op::mul, {wide(*value_), number(factor, wide(*value_))});
  }

  Value negated(Value x) { return apply(Op::bit_not, {x}); }

  /// Replaces the scores by `fill` where `keep` is false.
  void fill(Value keep, double fill, DType dtype) {
    const Value kept = value_ ? wide(*value_) : b_.literal(0, {dtype, b_.shape(keep)});
    Value removed = number(fill, kept);
    // A row that is all `fill` attends evenly, whatever its scores were.
    if (fill > kSwampsScore) {
      removed =
          apply(Op::where, {over_keys(Op::bit_or, keep), removed, number(kSwampsScore, kept)});
    }
    value_ = apply(Op::where, {keep, kept, removed});
  }

  /// As a mask of `shape`. On a row with no key, softmax gives NaN where attention gives zeros.
  std::optional<Value> finish(const Shape& shape) {
    if (!value_) return std::nullopt;
    const Value peak = over_keys(Op::max, *value_);
    const Value has_no_key = apply(Op::eq, {peak, number(-INFINITY, peak)});
    return b_.reshape(apply(Op::where, {has_no_key, number(NAN, peak), *value_}), shape);
  }

 private:
  Value number(double value, Value like) { return b_.literal(value, b_.type(like)); }

  Value wide(Value x) {
    const Value few = without_repeats(b_, x);
    return b_.broadcast(b_.cast(few, compute_type(b_.dtype(x))), b_.shape(x));
  }

  Value over_keys(Op combine, Value x) {
    const Value few = without_repeats(b_, x);
    return b_.broadcast(b_.reduce(combine, few, {b_.type(x).rank() - 1}), b_.shape(x));
  }

  /// A scalar op on operands that may be reshapes of each other, in the shape of higher rank.
  Value apply(Op op, Values operands) {
    Shape shape;
    for (Value x : operands) shape = b_.shape(x).size() > shape.size() ? b_.shape(x) : shape;
    Shape needed(shape.size(), 1);
    for (Value& x : operands) {
      x = without_repeats(b_, simplest_reshape(b_, x, shape));
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (b_.shape(x)[axis] != 1) needed[axis] = shape[axis];
      }
    }
    for (Value& x : operands) x = b_.broadcast(x, needed);
    return b_.broadcast(b_.add(op, operands), shape);
  }

  Builder& b_;
  std::optional<Value> value_;
};

}  // namespace

std::optional<Scores> find_scores(const Graph& graph, const std::vector<Values>& users,
                                  Value probabilities) {
  return Search(graph, users, graph[probabilities].type).from(probabilities, false);
}

std::optional<Scoring> fold_edits(Rewriter& b, const Graph& graph, const Scores& scores,
                                  Masks& masks, Scoring scoring) {
  const Shape query_shape = b.shape(scoring.query);
  Shape shape = query_shape;
  shape.back() = graph[scores.matmul].type.shape.back();
  Bias bias(b);
  std::vector<Masks::Pattern> patterns;  // Of the masks that have an effect.

  for (const auto [value, side] : scores.edits) {
    const Node& edit = graph[value];
    const Value other = edit.operands[edit.op == Op::where ? 3 - side : 1 - side];
    const std::optional<double> number = number_in(graph, other);
    if (edit.op == Op::add || edit.op == Op::where) {
      const Value mask = edit.op == Op::add ? other : edit.operands[0];
      const Masks::Pattern pattern = masks.pattern(b, mask, side == 1);
      if (pattern == Masks::Pattern::keeps_all) continue;
      patterns.push_back(edit.type.shape.end()[-2] == shape[2] ? pattern : Masks::Pattern::other);
      if (edit.op == Op::add) {
        bias.add(b.mapped(mask));
      } else {
        const Value keep = side == 1 ? b.mapped(mask) : bias.negated(b.mapped(mask));
        bias.fill(keep, rounded(number.value_or(0), edit.type.dtype),
                  compute_type(edit.type.dtype));
      }
    } else if (number) {
      const double factor = edit.op == Op::mul ? *number : 1 / *number;
      scoring.scale *= factor;
      bias.scale(factor);
      if (factor < kLeastFactor && !patterns.empty()) return std::nullopt;
    } else {
      // A factor that is the same for every key moves to the queries.
      const Value factor = without_repeats(b, simplest_reshape(b, b.mapped(other), shape));
      if (!patterns.empty() || b.shape(factor).back() != 1 ||
          b.dtype(factor) != b.dtype(scoring.query)) {
        return std::nullopt;
      }
      scoring.query = b.add(edit.op, {scoring.query, b.broadcast(factor, query_shape)});
    }
  }
  scoring.is_causal = patterns == std::vector{Masks::Pattern::causal};
  if (!scoring.is_causal) scoring.mask = bias.finish(shape);
  return scoring;
}

}  // namespace cupola
