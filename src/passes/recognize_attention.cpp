#include <cmath>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Beyond this head size, two matmuls are the better plan.
constexpr int64_t kLargestHead = 256;

/// A matmul's left operand as `batches` matrices of `rows`.
struct Batching {
  Expr batches, rows;

  bool operator==(const Batching&) const = default;
};

Batching batching_of(const Graph& graph, const Node& matmul) {
  const std::span<const Expr> shape = matmul.type.shape;
  const size_t batch_axes = graph[matmul.operands[1]].type.shape.size() - 2;
  return {element_count(shape.first(batch_axes)),
          element_count(shape.first(shape.size() - 1).subspan(batch_axes))};
}

struct Scores {
  Value matmul;
  double scale;
};

/// Follows `probabilities` back through one softmax over keys, and the scalings before it, to a
/// matmul. Nothing else may read anything on the way.
std::optional<Scores> find_scores(const Graph& graph, const std::vector<Values>& users,
                                  Value probabilities) {
  const Type& type = graph[probabilities].type;
  bool has_softmax = false;
  double scale = 1;
  for (Value value = probabilities; users[value].size() == 1; value = graph[value].operands[0]) {
    const Node& node = graph[value];
    if (node.type.rank() == 0 || node.type.shape.back() != type.shape.back() ||
        (node.type.dtype != type.dtype && node.type.dtype != compute_type(type.dtype))) {
      break;
    }
    if (node.op == Op::matmul && has_softmax && node.type.dtype == type.dtype) {
      return scale > 0 && std::isfinite(scale) ? std::optional(Scores{value, scale}) : std::nullopt;
    }
    const bool is_scaling = has_softmax && (node.op == Op::mul || node.op == Op::div) &&
                            graph[node.operands[1]].op == Op::literal;
    if (is_scaling) {
      const double factor = graph[node.operands[1]].real("value");
      scale = node.op == Op::mul ? scale * factor : scale / factor;
    } else if (node.op == Op::softmax && !has_softmax &&
               node.ints("axes") == Ints{node.type.rank() - 1}) {
      has_softmax = true;
    } else if (node.op != Op::reshape && node.op != Op::cast) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace

Graph recognize_attention(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<Values> users = users_of(graph);

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::matmul || !is_float(node.type.dtype)) return std::nullopt;
    const Node& mixing = graph[b.current()];
    const std::optional<Scores> scores = find_scores(graph, users, mixing.operands[0]);
    if (!scores) return std::nullopt;
    const Node& scoring = graph[scores->matmul];
    const Value query = b.mapped(scoring.operands[0]), key = b.mapped(scoring.operands[1]);
    const auto [batches, rows] = batching_of(graph, scoring);
    const auto is_head = [](Expr size) {
      return size.is_constant() && size.value() <= kLargestHead;
    };
    if (batching_of(graph, mixing) != Batching{batches, rows} || !is_head(b.shape(key).back()) ||
        !is_head(node.type.shape.back())) {
      return std::nullopt;
    }

    // The last batch axis usually is the heads, and then the permutes cancel the model's own.
    const Shape& key_shape = b.shape(key);
    const Expr heads = key_shape.size() > 2 ? key_shape[key_shape.size() - 3] : 1;
    const Expr outer =
        element_count(std::span(key_shape).first(std::max<size_t>(key_shape.size(), 3) - 3));
    const Ints swap_heads{0, 2, 1, 3};
    const auto by_head = [&](Value x, Expr length) {
      return simplest_permute(b, simplest_reshape(b, x, {outer, heads, length, b.shape(x).back()}),
                              swap_heads);
    };
    const Expr keys = scoring.type.shape.back();
    const Value result = b.add(
        Op::attention,
        {by_head(query, rows), by_head(key, keys), by_head(b.transpose(node.operands[1]), keys)},
        {{"causal", int64_t{0}},
         {"scale", scores->scale},
         {"tf32", std::min(node.integer("tf32"), scoring.integer("tf32"))}});
    return simplest_reshape(b, b.permute(result, swap_heads), node.type.shape);
  });
}

}  // namespace cupola
