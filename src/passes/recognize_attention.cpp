#include <cmath>

#include "ir/analysis.h"
#include "passes/quantized_weights.h"
#include "passes/scores.h"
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

/// Queries or keys without the scalings, which go into `scale`, and the casts from `dtype` that
/// the model put under their views.
Value bare(Builder& b, Value x, DType dtype, double& scale) {
  const Node& node = b[x];
  if (category(node.op) == Category::view) {
    const Value under = bare(b, node.operands[0], dtype, scale);
    return under == node.operands[0] ? x : b.clone(node, {under});
  }
  if ((node.op == Op::mul || node.op == Op::div) && b[node.operands[1]].op == Op::literal) {
    const double number = b[node.operands[1]].real("value");
    scale *= node.op == Op::mul ? number : 1 / number;
    return bare(b, node.operands[0], dtype, scale);
  }
  const bool widens =
      node.op == Op::cast && node.type.dtype != dtype && b.dtype(node.operands[0]) == dtype;
  return widens ? bare(b, node.operands[0], dtype, scale) : x;
}

/// The batches as two axes. The last is the heads if the model has them, even if it flattened
/// them for a bmm, and then our permutes cancel its own.
Shape batch_and_heads(const Graph& graph, const Node& scoring) {
  const Shape& query = graph[scoring.operands[0]].type.shape;
  const Shape& source = graph[look_through_reshapes(graph, scoring.operands[0])].type.shape;
  std::span<const Expr> shape = graph[scoring.operands[1]].type.shape;
  if (shape.size() == 2) return {1, 1};
  if (source.size() > query.size() && std::equal(query.end() - 2, query.end(), source.end() - 2)) {
    shape = source;
  }
  return {element_count(shape.first(shape.size() - 3)), shape[shape.size() - 3]};
}

/// Builds `attention` on one of each run of key and value heads that only repeat each other.
Value with_shared_heads(Builder& b, Node attention) {
  const Expr heads = b.shape(attention.operands[1])[2];
  for (int64_t run = heads.is_constant() ? heads.value() : 1; run > 1; --run) {
    if (!is_multiple(heads, run)) continue;
    const auto one_of_each = [&](Value x) -> std::optional<Value> {
      const Shape& shape = b.shape(x);
      const Value runs = b.reshape(x, {shape[0], shape[1], heads / run, run, shape[3]});
      if (b.shape(without_repeats(b, runs))[3] != 1) return std::nullopt;
      return b.reshape(b.slice(runs, 3, 0, 1), {shape[0], shape[1], heads / run, shape[3]});
    };
    const std::optional<Value> key = one_of_each(attention.operands[1]);
    if (const auto value = key ? one_of_each(attention.operands[2]) : std::nullopt; key && value) {
      attention.operands[1] = *key;
      attention.operands[2] = *value;
      break;
    }
  }
  return b.clone(attention, attention.operands);
}

}  // namespace

Graph recognize_attention(const Graph& graph, const PassContext& context) {
  const std::vector<Values> users = users_of(graph);
  Masks masks(graph, context);

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const DType dtype = node.type.dtype;
    if (node.op == Op::attention) return with_shared_heads(b, node);
    if (node.op != Op::matmul || is_narrow(b.dtype(node.operands[0])) || !is_float(dtype))
      return std::nullopt;
    const Node& mixing = graph[b.current()];
    const auto quantized = find_quantized_weights(graph, users, mixing.operands[0]);
    const std::optional<Scores> scores =
        find_scores(graph, users, quantized ? quantized->probabilities : mixing.operands[0]);
    if (!scores) return std::nullopt;

    const Node& product = graph[scores->matmul];
    double scale = 1;
    const Value query = bare(b, b.mapped(product.operands[0]), dtype, scale);
    const Value key = bare(b, b.mapped(product.operands[1]), dtype, scale);
    const Batching batching = batching_of(graph, product);
    const auto is_head_size = [](Expr size) {
      return size.is_constant() && size.value() <= kLargestHead;
    };
    if (batching_of(graph, mixing) != batching || !is_head_size(b.shape(key).back()) ||
        !is_head_size(node.type.shape.back()) || b.dtype(query) != dtype || b.dtype(key) != dtype) {
      return std::nullopt;
    }

    const Shape batch = batch_and_heads(graph, product);
    const auto by_head = [&](Value x, Expr length) {
      return simplest_reshape(b, x, {batch[0], batch[1], length, b.shape(x).back()});
    };
    const std::optional<Scoring> scoring =
        fold_edits(b, graph, *scores, masks, context, {by_head(query, batching.rows), scale});
    if (!scoring || !(scoring->scale > 0) || std::isinf(scoring->scale)) return std::nullopt;

    const Ints swap_heads{0, 2, 1, 3};
    const Expr keys = product.type.shape.back();
    Values operands{scoring->query, by_head(key, keys),
                    by_head(b.transpose(node.operands[1]), keys)};
    for (Value& operand : operands) operand = simplest_permute(b, operand, swap_heads);
    Node attention{Op::attention,
                   operands,
                   {{"causal", int64_t{scoring->is_causal}},
                    {"scale", scoring->scale},
                    {"tf32", std::min(node.integer("tf32"), product.integer("tf32"))}}};
    if (quantized) attention = quantized->grid.applied_to(attention);
    const Value result = with_shared_heads(b, scoring->masking.applied_to(attention));
    return simplest_reshape(b, b.permute(result, swap_heads), node.type.shape);
  });
}

}  // namespace cupola
