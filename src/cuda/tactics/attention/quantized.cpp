#include "cuda/tactics/attention/quantized.h"

#include <algorithm>
#include <cmath>

#include "cuda/tactics/attention/operands.h"
#include "ir/masking.h"
#include "passes/dequantized.h"

namespace cupola::cuda {
namespace {

/// Float32 holds the sums of this many products of bytes exactly.
constexpr int64_t kLargestHead = 256;

std::optional<double> number_in(const Graph& graph, Value value) {
  const Node& source = graph[look_through(graph, value, is_unpadded_view)];
  return source.op == Op::literal ? std::optional(source.real("value")) : std::nullopt;
}

int64_t least_of(DType bytes) { return bytes == DType::u8 ? 0 : -128; }

std::optional<int64_t> zero_point(const Builder& b, const Dequantized& parts) {
  const std::optional<double> zero = parts.zero ? number_in(b.graph(), *parts.zero) : 0;
  const auto least = static_cast<double>(least_of(b.dtype(parts.stored)));
  if (!zero || *zero != std::clamp(std::round(*zero), least, least + 255)) return std::nullopt;
  return static_cast<int64_t>(*zero);
}

/// The product of vectors that have an element for each group of heads, whatever their groups.
Value product_by_head(Builder& b, const Values& factors, Expr heads) {
  Value product = b.literal(1, {DType::f32, {heads, 1}});
  for (Value factor : factors) {
    const Expr groups = b.shape(factor)[2];
    const Value column = b.reshape(b.cast(factor, DType::f32), {groups, 1});
    const Value spread = b.reshape(b.broadcast(column, {groups, heads / groups}), {heads, 1});
    product = b.add(Op::mul, {product, spread});
  }
  return product;
}

}  // namespace

std::optional<QuantizedHeads> QuantizedHeads::of(Builder& b, const Node& attention) {
  if (attention.type.dtype == DType::f64 || Masking::of(b.graph(), attention).edit) {
    return std::nullopt;
  }
  QuantizedHeads found{.score_scale = attention.real("scale")};
  Values of_scores, of_values;
  Expr heads = 1;
  for (int i = 0; i < 3; ++i) {
    const std::optional<Dequantized> parts = as_dequantized(b, attention.operands[i]);
    if (!parts || !is_int8(b.dtype(parts->stored))) return std::nullopt;
    const std::optional<int64_t> zero = zero_point(b, *parts);
    const int64_t size = b.shape(parts->stored)[3].value();
    if (!zero || size == 0 || size > kLargestHead) return std::nullopt;
    found.stored.push_back(parts->stored);
    found.zeros.push_back(*zero);
    for (Value scale : parts->scales) {
      if (const std::optional<double> number = number_in(b.graph(), scale)) {
        (i < 2 ? found.score_scale : found.value_scale) *= *number;
        continue;
      }
      const Value few = compact(b, scale);
      const Expr own_heads = b.shape(few)[2];
      if (b.shape(few) != Shape{1, 1, own_heads, 1}) return std::nullopt;
      (i < 2 ? of_scores : of_values).push_back(few);
      if (own_heads != 1) heads = attention.type.shape[2];
      found.varies_in_group |= own_heads != 1 && i == 0;
    }
  }
  if (!of_scores.empty() || !of_values.empty()) {
    found.head_scales =
        b.concat({product_by_head(b, of_scores, heads), product_by_head(b, of_values, heads)}, 1);
  }
  return found;
}

Node QuantizedHeads::in_bytes(Node attention) const {
  std::ranges::copy(stored, attention.operands.begin());
  attention.attributes["scale"] = score_scale;
  return attention;
}

Node QuantizedHeads::in_whole_numbers(Builder& b, Node attention) const {
  for (int i : {0, 1}) {
    const Value wide = b.cast(stored[i], attention.type.dtype);
    attention.operands[i] =
        b.add(Op::sub, {wide, b.literal(static_cast<double>(zeros[i]), b.type(wide))});
  }
  attention.attributes["scale"] = score_scale;
  return attention;
}

Atom QuantizedHeads::atom(const Graph& graph) const {
  return *atom_for(graph[stored[0]].type.dtype, graph[stored[1]].type.dtype);
}

std::vector<Constant> QuantizedHeads::constants(const Graph& graph) const {
  const auto farthest = [&](int i) {
    const int64_t below = zeros[i] - least_of(graph[stored[i]].type.dtype);
    return std::max(below, 255 - below);
  };
  const int64_t depth = graph[stored[0]].type.shape[3].value();
  return {Constant::type("Value", format_as(graph[stored[2]].type.dtype)),
          {"kQueryZero", zeros[0]},
          {"kKeyZero", zeros[1]},
          {"kValueZero", zeros[2]},
          {"kZerosProduct", depth * zeros[0] * zeros[1]},
          {"kLargestProduct", depth * farthest(0) * farthest(1)},
          {"kValueScale", spell(value_scale)}};
}

}  // namespace cupola::cuda
