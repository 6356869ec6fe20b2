#include "passes/scores.h"

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"
#include "ir/edit.h"
#include "passes/edits.h"
#include "passes/guards.h"
#include "passes/mask_folder.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// The number that `value` has throughout, if it is a literal or a cast of one.
std::optional<double> number_in(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op == Op::literal && is_float(node.type.dtype)) return node.real("value");
  const bool is_exact = node.op == Op::broadcast ||
                        (node.op == Op::cast && compute_type(node.type.dtype) == node.type.dtype);
  return is_exact ? number_in(graph, node.operands[0]) : std::nullopt;
}

/// The operands of `node` that could be the scores.
std::vector<size_t> sides_of(const Node& node) {
  switch (node.op) {
    case Op::add:
    case Op::mul: return {0, 1};
    case Op::sub:
    case Op::div:
    case Op::cast: return {0};
    case Op::where: return {1, 2};
    default: return {};
  }
}

class Search {
 public:
  Search(const Graph& graph, const std::vector<Values>& users, const Type& probabilities)
      : graph_(graph), users_(users), type_(probabilities) {}

  [[nodiscard]] std::optional<Scores> from_weights(Value value) const {
    if (!fits(value) || users_[value].size() != 1) return std::nullopt;
    const Node& node = graph_[value];
    if (node.op == Op::reshape || node.op == Op::cast) return from_weights(node.operands[0]);
    const bool is_safe = clears_empty_rows(node);
    const Node& softmax = is_safe ? graph_[node.operands[2]] : node;
    if (softmax.op != Op::softmax || softmax.ints("axes") != Ints{node.type.rank() - 1}) {
      return std::nullopt;
    }
    const size_t readers = is_safe ? 2 : 1;
    std::optional<Scores> scores = from_scores(softmax.operands[0], false, readers);
    if (!scores) scores = from_scores(softmax.operands[0], true, readers);
    if (scores) scores->is_safe = is_safe;
    return scores;
  }

 private:
  [[nodiscard]] bool fits(Value value) const {
    const auto& [dtype, shape] = graph_[value].type;
    return shape.size() >= 2 && shape.back() == type_.shape.back() &&
           (dtype == type_.dtype || dtype == compute_type(type_.dtype));
  }

  [[nodiscard]] bool is_products(Value value) const {
    const Node& node = graph_[value];
    return node.op == Op::matmul && fits(value) && !is_fp8(graph_[node.operands[0]].type.dtype);
  }

  /// Whether `node` is a softmax but for zeros in the rows whose greatest score is -inf.
  [[nodiscard]] bool clears_empty_rows(const Node& node) const {
    const auto is_only = [&](Value value, Op op) {
      return graph_[value].op == op && users_[value].size() == 1;
    };
    if (node.op != Op::where || !is_only(node.operands[0], Op::broadcast) ||
        !graph_[node.operands[1]].is_literal(0) || !is_only(node.operands[2], Op::softmax)) {
      return false;
    }
    const Value test = graph_[node.operands[0]].operands[0];
    if (!is_only(test, Op::eq) || !is_only(graph_[test].operands[0], Op::reduce)) return false;
    const Node &peak = graph_[graph_[test].operands[0]], &softmax = graph_[node.operands[2]];
    return graph_[graph_[test].operands[1]].is_literal(-HUGE_VAL) &&
           peak.text("combine") == "max" && peak.operands == softmax.operands &&
           peak.sizes("axes") == softmax.sizes("axes");
  }

  /// With `takes_any`, the edits may start from any elementwise work on the matmul.
  [[nodiscard]] std::optional<Scores> from_scores(Value value, bool takes_any,
                                                  size_t readers = 1) const {
    if (!fits(value) || users_[value].size() != readers) return std::nullopt;
    const Node& node = graph_[value];
    if (is_products(value)) return Scores{value};
    if (node.op == Op::reshape) {
      if (std::optional<Scores> scores = from_scores(node.operands[0], takes_any)) return scores;
    }
    for (size_t side : sides_of(node)) {
      if (std::optional<Scores> scores = from_scores(node.operands[side], takes_any)) {
        scores->edits.push_back({value, side});
        return scores;
      }
    }
    const auto matmul = takes_any ? products_under(graph_, users_, value) : std::nullopt;
    return matmul && is_products(*matmul) ? std::optional(Scores{*matmul, value}) : std::nullopt;
  }

  const Graph& graph_;
  const std::vector<Values>& users_;
  const Type& type_;
};

/// Scales the queries by a `factor` that is the same for every key, if they can take it. Float16
/// ones could leave their range, so they take a fraction, and the scale takes a power of two.
bool scale_queries(Rewriter& b, const PassContext& context, Op op, Value factor, Scoring& scoring) {
  const Type type = b.type(scoring.query);
  const auto apply = [&](Value by) {
    const Value query = b.cast(scoring.query, b.dtype(by));
    scoring.query = b.cast(b.add(op, {query, b.broadcast(by, type.shape)}), type.dtype);
    return true;
  };
  if (context.stored_as(type.dtype) != DType::f16) return apply(factor);
  if (!constants_of(b.graph())[factor]) return false;

  const auto number = [&](double value) { return b.literal(value, b.type(factor)); };
  for (double power : {1., 8., 128.}) {
    const Value fraction = b.add(Op::mul, {factor, number(op == Op::mul ? 1 / power : power)});
    const Value size = b.add(Op::abs, {fraction});
    const double least = op == Op::mul ? 1. / 128 : 1;
    const Value fits = b.add(Op::bit_and, {b.add(Op::le, {number(least), size}),
                                           b.add(Op::le, {size, number(least * 128)})});
    if (!assume(b, context, fits)) continue;
    scoring.scale *= power;
    return apply(fraction);
  }
  return false;
}

Shape shape_of(const Builder& b, const Graph& graph, const Scores& scores, const Scoring& scoring) {
  Shape shape = b.shape(scoring.query);
  shape.back() = graph[scores.matmul].type.shape.back();
  return shape;
}

/// The operand of an edit that is not the scores, nor the condition of a `where`.
Value other_of(const Node& edit, size_t side) {
  return edit.operands[edit.op == Op::where ? 3 - side : 1 - side];
}

/// Makes a scale, a bias and a mask of all the edits.
std::optional<Scoring> fold(Rewriter& b, const Graph& graph, const Scores& scores, Masks& masks,
                            const PassContext& context, Scoring scoring) {
  using Kind = Masks::Pattern::Kind;
  const Shape shape = shape_of(b, graph, scores, scoring);
  MaskFolder folder(b);

  for (const auto [value, side] : scores.edits) {
    const Node& edit = graph[value];
    if (edit.op == Op::cast) {
      folder.cast(edit.type.dtype);
      continue;
    }
    const Value other = other_of(edit, side);
    const MaskFolder::Operand operand{b.mapped(other), number_in(graph, other)};
    if (edit.op == Op::mul || edit.op == Op::div) {
      if (scores.start != scores.matmul) return std::nullopt;
      if (operand.number) {
        scoring.scale *= edit.op == Op::mul ? *operand.number : 1 / *operand.number;
      } else {
        const Value factor = without_repeats(b, simplest_reshape(b, operand.value, shape));
        // Rounding the queries again costs no more than eager's rounding of their products.
        const bool is_rounded = graph[scores.matmul].type.dtype == b.dtype(scoring.query);
        if (!is_rounded || b.shape(factor).back() != 1 ||
            !scale_queries(b, context, edit.op, factor, scoring)) {
          return std::nullopt;
        }
      }
      folder.scale(edit.op, operand);
      continue;
    }

    const Value mask = edit.op == Op::where ? edit.operands[0] : other;
    const Masks::Pattern pattern = masks.pattern(b, mask, side == 1);
    if (pattern.kind == Kind::keeps_all) continue;
    const bool is_causal = pattern.kind == Kind::causal && edit.type.shape.end()[-2] == shape[2];
    if (edit.op == Op::where) {
      folder.select(b.mapped(mask), side == 1, is_causal, operand);
    } else if (edit.op == Op::add) {
      folder.add(operand.value, is_causal ? std::optional(pattern.added) : std::nullopt);
    } else {
      folder.subtract(operand.value);
    }
  }
  std::tie(scoring.masking, scoring.is_causal) = folder.finish(shape);
  scoring.masking.is_safe = scores.is_safe;
  return scoring;
}

/// Puts the work up to the start of the edits before the rest of `scoring`, if that is only a mask.
std::optional<Scoring> with_edit(const Rewriter& b, const Edits& edits, const Scores& scores,
                                 Scoring scoring) {
  Masking& masking = scoring.masking;
  if (masking.bias || masking.replaces == Masking::Replaces::product) return std::nullopt;
  std::optional<Edits::Edit> edit = edits.up_to(scores.start);
  if (!edit) return std::nullopt;
  // An edit may put a row's scores as low as a finite fill, so that the later keys count.
  if (scoring.is_causal && std::isfinite(masking.fill) && !cap_of(edit->graph)) {
    scoring.is_causal = false;
    masking.hides_future = true;
  }
  masking.edit = std::move(edit->graph);
  for (Value term : edit->terms) masking.terms.push_back(b.mapped(term));
  return scoring;
}

}  // namespace

std::optional<Scores> find_scores(const Graph& graph, const std::vector<Values>& users,
                                  Value probabilities) {
  return Search(graph, users, graph[probabilities].type).from_weights(probabilities);
}

std::optional<Scoring> fold_edits(Rewriter& b, const Graph& graph, const Scores& scores,
                                  Masks& masks, const PassContext& context, Scoring scoring) {
  const Edits edits(graph, scores.matmul, shape_of(b, graph, scores, scoring));
  // With the first `count` edits in the attention's own.
  const auto fold_after = [&](size_t count) -> std::optional<Scoring> {
    Scores rest = scores;
    if (count > 0) rest.start = scores.edits[count - 1].value;
    rest.edits.erase(rest.edits.begin(), rest.edits.begin() + static_cast<ptrdiff_t>(count));
    const std::optional<Scoring> folded = fold(b, graph, rest, masks, context, scoring);
    return folded && rest.start != rest.matmul ? with_edit(b, edits, rest, *folded) : folded;
  };
  const auto is_better_computed = [&](const Scores::Edit& edit) {
    const Node& node = graph[edit.value];
    return (node.op == Op::add || node.op == Op::sub) &&
           edits.is_better_computed(other_of(node, edit.side));
  };
  size_t least = scores.edits.size();
  while (least > 0 && !is_better_computed(scores.edits[least - 1])) --least;
  for (size_t count = least; count <= scores.edits.size(); ++count) {
    if (std::optional<Scoring> folded = fold_after(count)) return folded;
  }
  return least > 0 ? fold_after(0) : std::nullopt;
}

}  // namespace cupola
