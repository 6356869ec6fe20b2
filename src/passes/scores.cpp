#include "passes/scores.h"

#include "ir/analysis.h"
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

  [[nodiscard]] std::optional<Scores> from(Value value, bool has_softmax) const {
    const Node& node = graph_[value];
    const DType dtype = node.type.dtype;
    if (users_[value].size() != 1 || node.type.rank() < 2 ||
        node.type.shape.back() != type_.shape.back() ||
        (dtype != type_.dtype && dtype != compute_type(type_.dtype))) {
      return std::nullopt;
    }
    if (node.op == Op::reshape || (node.op == Op::cast && !has_softmax)) {
      return from(node.operands[0], has_softmax);
    }
    if (!has_softmax) {
      const bool is_over_keys =
          node.op == Op::softmax && node.ints("axes") == Ints{node.type.rank() - 1};
      return is_over_keys ? from(node.operands[0], true) : std::nullopt;
    }
    if (node.op == Op::matmul && !is_fp8(graph_[node.operands[0]].type.dtype)) return Scores{value};
    for (size_t side : sides_of(node)) {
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

}  // namespace

std::optional<Scores> find_scores(const Graph& graph, const std::vector<Values>& users,
                                  Value probabilities) {
  return Search(graph, users, graph[probabilities].type).from(probabilities, false);
}

std::optional<Scoring> fold_edits(Rewriter& b, const Graph& graph, const Scores& scores,
                                  Masks& masks, const PassContext& context, Scoring scoring) {
  using Kind = Masks::Pattern::Kind;
  Shape shape = b.shape(scoring.query);
  shape.back() = graph[scores.matmul].type.shape.back();
  MaskFolder folder(b);

  for (const auto [value, side] : scores.edits) {
    const Node& edit = graph[value];
    if (edit.op == Op::cast) {
      folder.cast(edit.type.dtype);
      continue;
    }
    const Value other = edit.operands[edit.op == Op::where ? 3 - side : 1 - side];
    const MaskFolder::Operand operand{b.mapped(other), number_in(graph, other)};
    if (edit.op == Op::mul || edit.op == Op::div) {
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
  return scoring;
}

}  // namespace cupola
