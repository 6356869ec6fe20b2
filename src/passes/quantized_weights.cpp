#include "passes/quantized_weights.h"

#include <cmath>

namespace cupola {
namespace {

/// Goes back through the first operands of values that have one user, and through their reshapes.
class Walk {
 public:
  Walk(const Graph& graph, const std::vector<Values>& users, Value start)
      : graph_(graph), users_(users), at_(start) {}

  [[nodiscard]] Value at() const { return at_; }
  [[nodiscard]] DType dtype() const { return graph_[at_].type.dtype; }

  /// Takes a step if that is through an `op`.
  bool through(Op op) {
    while (is_at(Op::reshape)) at_ = graph_[at_].operands[0];
    if (!is_at(op)) return false;
    at_ = graph_[at_].operands[0];
    return true;
  }

  /// The same for an op with a literal, which it gives.
  std::optional<double> by_literal(Op op) {
    while (is_at(Op::reshape)) at_ = graph_[at_].operands[0];
    if (!is_at(op) || !is_float(dtype())) return std::nullopt;
    const Node& other = graph_[graph_[at_].operands[1]];
    return other.op == Op::literal && through(op) ? std::optional(other.real("value"))
                                                  : std::nullopt;
  }

 private:
  [[nodiscard]] bool is_at(Op op) const { return graph_[at_].op == op && users_[at_].size() == 1; }

  const Graph& graph_;
  const std::vector<Values>& users_;
  Value at_;
};

}  // namespace

std::optional<QuantizedWeights> find_quantized_weights(const Graph& graph,
                                                       const std::vector<Values>& users,
                                                       Value weights) {
  const DType dtype = graph[weights].type.dtype;
  if (compute_type(dtype) != DType::f32) return std::nullopt;
  Walk walk(graph, users, weights);
  if (is_half(dtype)) walk.through(Op::cast);
  const std::optional<double> step = walk.by_literal(Op::mul);
  const double zero = walk.by_literal(Op::sub).value_or(0);
  if (!step || !walk.through(Op::cast) || !is_int8(walk.dtype())) return std::nullopt;
  const double least = walk.dtype() == DType::u8 ? 0 : -128;
  if (!walk.through(Op::cast)) return std::nullopt;
  const std::optional<double> high = walk.by_literal(Op::min), low = walk.by_literal(Op::max);
  if (!high || !low || walk.by_literal(Op::add).value_or(0) != zero || !walk.through(Op::round)) {
    return std::nullopt;
  }
  const std::optional<double> inverse = walk.by_literal(Op::mul);
  if (is_half(dtype)) walk.through(Op::cast);

  // No weight is negative, so the lower bound does nothing if a zero is within it.
  const bool is_grid = least <= *low && *low <= zero && zero < *high && *high <= least + 255 &&
                       zero == std::round(zero) && *high == std::round(*high);
  const bool undoes_step = inverse && *step > 0 && std::abs(*inverse * *step - 1) < 2e-7;
  if (!is_grid || !undoes_step || walk.dtype() != dtype || graph[walk.at()].type.rank() < 2 ||
      graph[walk.at()].type.shape.back() != graph[weights].type.shape.back()) {
    return std::nullopt;
  }
  return QuantizedWeights{walk.at(), {*step, static_cast<int64_t>(*high - zero)}};
}

}  // namespace cupola
