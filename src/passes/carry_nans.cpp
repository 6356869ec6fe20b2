// Integers cannot hold a NaN, so a model that passes one on says where(x != x, x, dequantised x).
// This pass computes with the dequantised value alone, and follows the NaNs beside it as marks.
// They go back in wherever the work ends that marks can follow.

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"
#include "passes/dequantized.h"
#include "passes/finiteness.h"
#include "passes/marks.h"

namespace cupola {
namespace {

/// A value that equals `clean` wherever `mark` is clear.
struct Carried {
  Value clean, mark;
  bool is_nan;  ///< Whether it is NaN in all the other places. If not, it may be anything.
};

/// Whether a node is where(x != x, x, y).
bool passes_nans(const Graph& graph, const Node& node) {
  if (node.op != Op::where) return false;
  const Node& test = graph[node.operands[0]];
  return test.op == Op::ne && test.operands == Values(2, node.operands[1]);
}

/// Whether a node is where(abs(x) == inf, NaN, x).
bool makes_infinities_nan(const Graph& graph, const Node& node) {
  if (node.op != Op::where || !is_float(node.type.dtype)) return false;
  const Node &test = graph[node.operands[0]], &fill = graph[node.operands[1]];
  if (test.op != Op::eq || fill.op != Op::literal) return false;
  const Node& size = graph[test.operands[0]];
  return size.op == Op::abs && size.operands[0] == node.operands[2] &&
         graph[test.operands[1]].is_literal(INFINITY) && std::isnan(fill.real("value"));
}

class Carrier {
 public:
  Carrier(Rewriter& b, const Graph& graph, const PassContext& context)
      : b_(b), graph_(graph), constants_(constants_of(graph)), finiteness_(b, context), marks_(b) {}

  /// Gives the true value. It is dead code unless something reads it that marks cannot follow.
  std::optional<Value> build(const Node& node) {
    const Node& old = graph_[b_.current()];
    if (passes_nans(b_.graph(), node) && as_dequantized(b_, node.operands[2]))
      return start(node, old);
    if (makes_infinities_nan(b_.graph(), node)) {
      const Value x = b_.clone(node, node.operands);
      search(b_.current(), node.operands[2], b_.add(Op::ne, {x, x}));
      return x;
    }
    if (std::ranges::none_of(old.operands, [&](Value v) { return find(v); })) return std::nullopt;
    const std::optional<Carried> result = follow(node, old);
    if (!result) return std::nullopt;
    if (brings_no_others(old)) carried_[b_.current()] = *result;
    const bool needs_no_mark = category(node.op) == Category::view || node.op == Op::concat ||
                               clean_operands(old) == node.operands;
    if (!result->is_nan || needs_no_mark) return std::nullopt;
    return marks_.apply(result->mark, result->clean);
  }

 private:
  [[nodiscard]] const Carried* find(Value old) const {
    const auto found = carried_.find(old);
    return found == carried_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] Values clean_operands(const Node& old) const {
    Values operands;
    for (Value v : old.operands) operands.push_back(find(v) ? find(v)->clean : b_.mapped(v));
    return operands;
  }

  /// Carries `old` as `x`, which is finite but where `is_nan`.
  void search(Value old, Value x, Value is_nan) {
    carried_[old] = {x, marks_.of(is_nan), true};
    finiteness_.marked(x);
  }

  /// Only a tensor that could have NaNs of its own is searched for them.
  std::optional<Value> start(const Node& node, const Node& old) {
    const Value is_nan = node.operands[0], x = node.operands[1];
    const Carried *given = find(old.operands[1]), *dequantized = find(old.operands[2]);
    if (given && given->is_nan && dequantized && marks_.covers(given->mark, dequantized->mark) &&
        finiteness_.is_finite_unless_marked(given->clean)) {
      carried_[b_.current()] = {dequantized->clean, given->mark, true};
      return marks_.apply(given->mark, dequantized->clean);
    }
    if (finiteness_.is_finite(x)) return node.operands[2];
    // The same search then serves a residual that reads x.
    if (!given && finiteness_.is_never_infinite(x)) search(old.operands[1], x, is_nan);
    carried_[b_.current()] = {node.operands[2], marks_.of(is_nan), true};
    return std::nullopt;
  }

  /// A value that may have NaNs beside those that are marked will have to be searched anyway.
  bool brings_no_others(const Node& old) {
    return std::ranges::all_of(old.operands, [&](Value operand) {
      return find(operand) || constants_[look_through_views(graph_, operand)] ||
             finiteness_.is_finite(b_.mapped(operand));
    });
  }

  std::optional<Carried> follow(const Node& node, const Node& old) {
    if (category(node.op) == Category::scalar) return through_scalar(node, old);
    const Carried* first = find(old.operands[0]);
    if (category(node.op) == Category::view) {
      return Carried{b_.clone(node, {first->clean}), marks_.through_view(node, first->mark),
                     first->is_nan};
    }
    std::vector<std::optional<Value>> marks;
    for (Value operand : old.operands) {
      const Carried* each = find(operand);
      if (each && !each->is_nan) return std::nullopt;
      marks.push_back(each ? std::optional(each->mark) : std::nullopt);
    }
    const auto count = std::ranges::count_if(marks, &std::optional<Value>::has_value);
    std::optional<Value> mark;
    if (node.op == Op::concat) {
      mark = marks_.joined(node, marks);
    } else if (node.op == Op::attention) {
      mark = through_attention(node, marks);
    } else if (first && count == 1 && is_float(node.type.dtype)) {
      mark = through_sums(node, first->mark);
    }
    if (!mark) return std::nullopt;
    return Carried{b_.clone(node, clean_operands(old)), *mark, true};
  }

  Carried through_scalar(const Node& node, const Node& old) {
    const Values& given = old.operands;
    std::optional<Value> mark;
    for (Value operand : given) {
      if (const Carried* each = find(operand)) {
        mark = mark ? marks_.either(*mark, each->mark) : each->mark;
      }
    }
    const auto is_exact = [&](Value operand) { return !find(operand) || find(operand)->is_nan; };
    const auto fills_mark = [&](Value operand) {
      const Carried* each = find(operand);
      return each && each->is_nan && marks_.covers(each->mark, mark.value());
    };
    const bool spreads = is_float(node.type.dtype) && node.op != Op::pow && node.op != Op::copysign;
    const bool is_nan = node.op == Op::where ? fills_mark(given[1]) && fills_mark(given[2])
                                             : spreads && (std::ranges::all_of(given, is_exact) ||
                                                           std::ranges::any_of(given, fills_mark));
    return {b_.clone(node, clean_operands(old)), mark.value(), is_nan};
  }

  /// Work that keeps channels apart is followed only by marks for whole pixels. For any others the
  /// marks would cost as much as the work.
  std::optional<Value> through_sums(const Node& node, Value mark) {
    const Shape& shape = b_.shape(node.operands[0]);
    if (node.op == Op::matmul || (node.op == Op::convolution && node.integer("groups") == 1)) {
      mark = marks_.along(mark, shape, {std::ssize(shape) - 1});
    }
    if (shape.empty() || b_.shape(mark).back() != 1) return std::nullopt;
    if (node.op == Op::matmul) return mark;
    if (node.op == Op::convolution || node.op == Op::pool) return marks_.in_windows(node, mark);
    if (node.op != Op::reduce && category(node.op) != Category::composite) return std::nullopt;
    return marks_.along(mark, shape, node.ints("axes"));
  }

  /// A marked value reaches every query, as even a weight of zero keeps a NaN.
  std::optional<Value> through_attention(const Node& node,
                                         const std::vector<std::optional<Value>>& marks) {
    const auto is_by_row = [&](std::optional<Value> mark) {
      return mark && b_.shape(*mark)[2] == 1 && b_.shape(*mark)[3] == 1;
    };
    const Shape& keys = b_.shape(node.operands[1]);
    if (node.integer("causal") != 0 || WeightGrid::of(node) || !is_by_row(marks[1]) ||
        !is_by_row(marks[2]) ||
        std::ranges::any_of(std::span(marks).subspan(3), &std::optional<Value>::has_value) ||
        (marks[0] && !is_by_row(marks[0])) || keys[1].range().min == 0) {
      return std::nullopt;
    }
    const Value of_values = marks_.along(marks[2].value(), keys, {1});
    Value mark = marks_.either(of_values, marks_.along(marks[1].value(), keys, {1}));
    if (marks[0]) mark = marks_.either(mark, marks[0].value());
    const Masking masking = Masking::of(b_.graph(), node);
    const bool may_hide = masking.edit || masking.replaces != Masking::Replaces::nothing;
    return may_hide && mark != of_values ? std::nullopt : std::optional(mark);
  }

  Rewriter& b_;
  const Graph& graph_;
  const std::vector<bool> constants_;
  Finiteness finiteness_;
  Marks marks_;
  std::map<Value, Carried> carried_;  ///< By the old graph's values.
};

}  // namespace

Graph carry_nans(const Graph& graph, const PassContext& context) {
  const auto starts = [&](const Node& node) { return passes_nans(graph, node); };
  if (std::ranges::none_of(graph.nodes, starts)) return graph;
  std::optional<Carrier> carrier;
  return rewrite(graph, [&](Rewriter& b, const Node& node) {
    if (!carrier) carrier.emplace(b, graph, context);
    return carrier->build(node);
  });
}

}  // namespace cupola
