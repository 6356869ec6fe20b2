#include "passes/finiteness.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/analysis.h"
#include "ir/masking.h"
#include "passes/dequantized.h"
#include "passes/guards.h"

namespace cupola {
namespace {

/// Whether a node's result is finite if its operands are.
bool stays_finite(const Graph& graph, const Node& node) {
  using enum Op;
  if (node.op == attention) {
    const Masking masking = Masking::of(graph, node);
    const bool fills_well =
        std::isfinite(masking.fill) || (masking.fill < 0 && (masking.is_safe || !masking.mask));
    return fills_well && !masking.edit;
  }
  if (node.op == layer_norm || node.op == rms_norm) return node.real("epsilon") > 0;
  constexpr std::array kOps{copy,   cast,   quantize, neg,    abs,  add,        sub,  mul,
                            min,    max,    where,    tanh,   erf,  sigmoid,    gelu, round,
                            concat, reduce, softmax,  matmul, pool, convolution};
  return category(node.op) == Category::view || std::ranges::count(kOps, node.op) > 0;
}

/// As the count of a mean is.
bool is_never_zero(const Graph& graph, Value value) {
  const Node* node = &graph[look_through(graph, value, is_unpadded_view)];
  if (node->op == Op::literal) return std::abs(node->real("value")) > 0;
  if (node->op == Op::cast) node = &graph[node->operands[0]];
  return node->op == Op::size && node->sizes("of")[0].range().min > 0;
}

}  // namespace

bool Finiteness::holds(Value value, Trusting trusting) {
  if (!is_float(b_.dtype(value)) || (trusting == Trusting::marked && marked_.contains(value))) {
    return true;
  }
  const std::pair key(value, trusting);
  if (!known_.contains(key)) {
    const bool found = find(value, trusting);
    known_[key] = found;
  }
  return known_[key];
}

bool Finiteness::find(Value value, Trusting trusting) {
  const Node& node = b_[value];
  const auto operand = [&](Value each) { return holds(each, trusting); };
  if (node.op == Op::literal) return std::isfinite(node.real("value"));
  if (stays_finite(b_.graph(), node)) {
    return (trusting == Trusting::norms && category(node.op) == Category::composite) ||
           std::ranges::all_of(node.operands, operand);
  }
  if (node.op == Op::div && is_never_zero(b_.graph(), node.operands[1])) {
    return operand(node.operands[0]);
  }
  if (trusting != Trusting::nothing) return is_finite(value);
  if (value >= std::ssize(constants_)) constants_ = constants_of(b_.graph());
  const DType wide = compute_type(node.type.dtype);
  return constants_[value] &&
         assume(b_, context_, is_within(b_, b_.cast(value, wide), greatest_of(wide)));
}

}  // namespace cupola
