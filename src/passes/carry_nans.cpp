// Integers cannot hold a NaN, so a model that passes one on says where(x != x, x, dequantised x).
// This pass computes with the dequantised value alone, and follows the NaNs beside it as marks.
// They go back in wherever the work ends that marks can follow.

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/analysis.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/marks.h"

namespace cupola {
namespace {

/// Whether a float op gives NaN wherever an operand has one.
bool spreads_nans(Op op) { return op != Op::pow && op != Op::copysign && op != Op::where; }

/// Whether an op's result is finite if its operands are, short of an overflow.
bool stays_finite(Op op) {
  using enum Op;
  constexpr std::array kOps{copy, cast,  quantize, neg,    abs,    add,  sub,
                            mul,  min,   max,      where,  tanh,   erf,  sigmoid,
                            gelu, round, concat,   reduce, matmul, pool, convolution};
  return category(op) == Category::view || std::ranges::count(kOps, op) > 0;
}

/// Whether every key and every value has a say in every row, and a row always has some weight.
bool attends_plainly(const Graph& graph, const Node& node) {
  if (node.op != Op::attention) return false;
  const Masking masking = Masking::of(graph, node);
  return node.integer("causal") == 0 && masking.replaces == Masking::Replaces::nothing &&
         (masking.is_safe || !masking.mask) && !masking.edit && !WeightGrid::of(node) &&
         graph[node.operands[1]].type.shape[1].range().min > 0;
}

/// Finds the values that can be neither NaN nor infinite, and assumes that of constants.
class Finiteness {
 public:
  Finiteness(Rewriter& b, const PassContext& context) : b_(b), context_(context) {}

  bool operator()(Value value) {
    if (!is_float(b_.dtype(value))) return true;
    if (!known_.contains(value)) {
      const bool found = find(value);
      known_[value] = found;
    }
    return known_[value];
  }

 private:
  bool find(Value value) {
    const Node& node = b_[value];
    if (node.op == Op::literal) return std::isfinite(node.real("value"));
    if (stays_finite(node.op) || attends_plainly(b_.graph(), node))
      return std::ranges::all_of(node.operands, std::ref(*this));
    if (node.op == Op::div && is_never_zero(node.operands[1])) return (*this)(node.operands[0]);
    if (value >= std::ssize(constants_)) constants_ = constants_of(b_.graph());
    const DType wide = compute_type(node.type.dtype);
    return constants_[value] &&
           assume(b_, context_, is_within(b_, b_.cast(value, wide), greatest_of(wide)));
  }

  /// As the count of a mean is.
  [[nodiscard]] bool is_never_zero(Value value) const {
    const Node* node = &b_[look_through(b_.graph(), value, is_unpadded_view)];
    if (node->op == Op::literal) return std::abs(node->real("value")) > 0;
    if (node->op == Op::cast) node = &b_[node->operands[0]];
    return node->op == Op::size && node->sizes("of")[0].range().min > 0;
  }

  Rewriter& b_;
  const PassContext& context_;
  std::vector<bool> constants_;
  std::map<Value, bool> known_;
};

/// A value that equals `clean` wherever `mark` is clear.
struct Carried {
  Value clean, mark;
  bool is_nan;  ///< Whether it is NaN in all the other places. If not, it may be anything.
};

class Carrier {
 public:
  Carrier(Rewriter& b, const Graph& graph, const PassContext& context)
      : b_(b),
        graph_(graph),
        users_(users_of(graph)),
        constants_(constants_of(graph)),
        is_finite_(b, context),
        marks_(b) {}

  /// Gives the true value. It is dead code unless something reads it that marks cannot follow.
  std::optional<Value> build(const Node& node) {
    const Node& old = graph_[b_.current()];
    if (passes_nans(node)) return start(node, old);
    if (std::ranges::none_of(old.operands, [&](Value v) { return carried_.contains(v); })) {
      return std::nullopt;
    }
    const std::optional<Carried> result = follow(node, old);
    if (!result) return std::nullopt;
    if (goes_on(old)) carried_[b_.current()] = *result;
    const bool only_moves = category(node.op) == Category::view || node.op == Op::concat;
    if (!result->is_nan || only_moves) return std::nullopt;
    return marks_.apply(result->mark, result->clean);
  }

 private:
  bool passes_nans(const Node& node) {
    if (node.op != Op::where) return false;
    const Node& test = b_[node.operands[0]];
    return test.op == Op::ne && test.operands == Values(2, node.operands[1]) &&
           as_dequantized(b_, node.operands[2]);
  }

  [[nodiscard]] const Carried* find(Value old) const {
    const auto found = carried_.find(old);
    return found == carried_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] Values clean_operands(const Node& old) const {
    Values operands;
    for (Value v : old.operands) operands.push_back(find(v) ? find(v)->clean : b_.mapped(v));
    return operands;
  }

  /// Only a tensor that could have NaNs of its own is searched for them.
  std::optional<Value> start(const Node& node, const Node& old) {
    const Carried *given = find(old.operands[1]), *dequantized = find(old.operands[2]);
    if (given && given->is_nan && dequantized && marks_.covers(given->mark, dequantized->mark) &&
        is_finite_(given->clean)) {
      carried_[b_.current()] = {dequantized->clean, given->mark, true};
      return marks_.apply(given->mark, dequantized->clean);
    }
    if (is_finite_(node.operands[1])) return node.operands[2];
    carried_[b_.current()] = {node.operands[2], marks_.of(node.operands[0]), true};
    return std::nullopt;
  }

  /// A value that a norm reads is stored with its NaNs, and should not be stored without them too.
  /// One that may have others will have to be searched anyway.
  bool goes_on(const Node& old) {
    const auto is_norm = [&](Value user) {
      return user != kResult && category(graph_[user].op) == Category::composite;
    };
    const auto brings_none = [&](Value operand) {
      return find(operand) || constants_[look_through_views(graph_, operand)] ||
             is_finite_(b_.mapped(operand));
    };
    return std::ranges::none_of(users_[b_.current()], is_norm) &&
           std::ranges::all_of(old.operands, brings_none);
  }

  std::optional<Carried> follow(const Node& node, const Node& old) {
    if (category(node.op) == Category::scalar) return through_scalar(node, old);
    if (node.op == Op::concat) return through_concat(node, old);
    if (attends_plainly(b_.graph(), node)) return through_attention(node, old);
    const Carried* given = find(old.operands[0]);
    const bool is_view = category(node.op) == Category::view;
    if (!given || !(given->is_nan || is_view)) return std::nullopt;
    const std::optional<Value> mark =
        is_view ? marks_.through_view(node, given->mark) : through_sums(node, given->mark);
    if (!mark) return std::nullopt;
    Values operands = node.operands;
    operands[0] = given->clean;
    return Carried{b_.clone(node, operands), *mark, given->is_nan};
  }

  Carried through_scalar(const Node& node, const Node& old) {
    std::optional<Value> mark;
    for (Value operand : old.operands) {
      if (const Carried* each = find(operand)) {
        mark = mark ? marks_.either(*mark, each->mark) : each->mark;
      }
    }
    const auto is_nan_there = [&](Value operand) {
      const Carried* each = find(operand);
      return each && each->is_nan && marks_.covers(each->mark, mark.value());
    };
    const auto is_exact = [&](Value operand) { return !find(operand) || find(operand)->is_nan; };
    const Values& given = old.operands;
    const bool is_nan = is_float(node.type.dtype) && !is_fp8(node.type.dtype) &&
                        (node.op == Op::where
                             ? is_nan_there(given[1]) && is_nan_there(given[2])
                             : spreads_nans(node.op) && (std::ranges::all_of(given, is_exact) ||
                                                         std::ranges::any_of(given, is_nan_there)));
    return {b_.clone(node, clean_operands(old)), mark.value(), is_nan};
  }

  std::optional<Carried> through_concat(const Node& node, const Node& old) {
    if (node.integer("axis") != node.type.rank() - 1) return std::nullopt;
    Values parts;
    for (Value operand : old.operands) {
      const Carried* part = find(operand);
      if (!part || !part->is_nan) return std::nullopt;
      parts.push_back(b_.broadcast(part->mark, graph_[operand].type.shape));
    }
    return Carried{b_.clone(node, clean_operands(old)), b_.clone(node, parts), true};
  }

  /// A query spoils its row, a key its head, and a value its column of the head.
  std::optional<Carried> through_attention(const Node& node, const Node& old) {
    const std::array<Ints, 3> summed{{{3}, {1, 3}, {1}}};
    Values operands = node.operands;
    std::optional<Value> mark;
    for (int i = 0; i < 3; ++i) {
      const Carried* given = find(old.operands[i]);
      if (!given || !given->is_nan) return std::nullopt;
      const Value own = marks_.along(given->mark, b_.shape(operands[i]), summed[i]);
      if (b_.shape(own)[2] != 1 && b_.shape(own)[2] != node.type.shape[2]) return std::nullopt;
      mark = mark ? marks_.either(*mark, own) : own;
      operands[i] = given->clean;
    }
    return Carried{b_.clone(node, operands), mark.value(), true};
  }

  /// Work that keeps channels apart is followed only by marks for whole pixels. For any others the
  /// marks would cost as much as the work.
  std::optional<Value> through_sums(const Node& node, Value mark) {
    const Shape& shape = b_.shape(node.operands[0]);
    if (node.op == Op::matmul || (node.op == Op::convolution && node.integer("groups") == 1)) {
      mark = marks_.along(mark, shape, {std::ssize(shape) - 1});
    }
    if (shape.empty() || b_.shape(mark).back() != 1 || !is_float(node.type.dtype)) {
      return std::nullopt;
    }
    switch (node.op) {
      case Op::matmul: return mark;
      case Op::reduce: return marks_.along(mark, shape, node.ints("axes"));
      case Op::convolution:
      case Op::pool: return marks_.in_windows(node, mark);
      default: return std::nullopt;
    }
  }

  Rewriter& b_;
  const Graph& graph_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
  Finiteness is_finite_;
  Marks marks_;
  std::map<Value, Carried> carried_;  ///< By the old graph's values.
};

}  // namespace

Graph carry_nans(const Graph& graph, const PassContext& context) {
  std::optional<Carrier> carrier;
  return rewrite(graph, [&](Rewriter& b, const Node& node) {
    if (!carrier) carrier.emplace(b, graph, context);
    return carrier->build(node);
  });
}

}  // namespace cupola
