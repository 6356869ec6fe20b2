// Attention with wide heads, as two products by cuBLASLt around a generated softmax. A fused kernel
// has no room for such a head's sums, and computes the scores again for each part of them.
//
// The scores go to memory in float32 or better, for a slab of the queries at a time.

#include <cmath>

#include "cuda/jit/parts.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/tactics.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"

namespace cupola::cuda {
namespace {

constexpr auto kLibrary = Emitter::User::library;
constexpr int64_t kWidestFusedHead = 256;
/// The most scores in a slab, and the most slabs, at the largest sizes.
constexpr int64_t kSlabScores = 64 << 20, kMostSlabs = 32;
/// Float16 weights are stored this many times larger, as a long row's would be subnormal.
constexpr double kHalfScale = 1 << 14;

Value like(Builder& b, double number, Value other) { return b.literal(number, b.type(other)); }

/// The softmax for some of the queries, on [batch, head, query, key].
class Slab {
 public:
  /// Of `count` queries from `first` on, which may pass the last, and keys padded to `keys`.
  Slab(Emitter& emitter, const Node& attention, Expr first, Expr count, Expr keys)
      : b_(emitter.builder()),
        node_(attention),
        masking_(Masking::of(emitter.graph(), attention)),
        shape_{attention.type.shape[0], attention.type.shape[2], count, keys},
        first_(first) {}

  /// Its rows of [batch, head, query, ..], with the last axis padded to `width`.
  [[nodiscard]] Value rows_of(Value all, Expr width) const {
    const Shape shape{shape_[0], shape_[1], shape_[2], width};
    if (first_ == 0 && shape == b_.shape(all)) return all;
    return b_.add(Op::pad, {all}, {{"low", Shape{0, 0, 0 - first_, 0}}}, {.shape = shape});
  }

  /// The weights, `times` larger, for the products of its queries and the keys.
  [[nodiscard]] Value weigh(Value products, double times) const {
    const Value scores = drop_keys(score(products));
    Value origin = b_.reduce(Op::max, scores, {3});
    if (masking_.is_safe) origin = replaced(origin, -INFINITY, 0);
    const Value powers = b_.add(Op::exp, {b_.add(Op::sub, {scores, b_.broadcast(origin, shape_)})});
    Value total = b_.reduce(Op::add, powers, {3});
    if (masking_.is_safe) total = replaced(total, 0, 1);
    const Value factor = b_.add(Op::div, {like(b_, times, total), total});
    return b_.add(Op::mul, {powers, b_.broadcast(factor, shape_)});
  }

 private:
  /// As Work::score() in kernels/attention/common.cuh.
  [[nodiscard]] Value score(Value products) const {
    using enum Masking::Replaces;
    const auto biased = [&](Value x) {
      if (!masking_.bias) return x;
      return b_.add(Op::add, {x, b_.cast(rows_of(*masking_.bias, shape_[3]), b_.dtype(x))});
    };
    const Value scaled = b_.add(Op::mul, {products, like(b_, node_.real("scale"), products)});
    if (!masking_.mask && !masking_.hides_future) return biased(scaled);
    Value hidden = like(b_, masking_.fill, products);
    if (masking_.replaces != Masking::Replaces::score) hidden = biased(hidden);
    if (masking_.replaces == nothing) hidden = b_.add(Op::add, {scaled, hidden});
    const Value shown = masking_.mask ? rows_of(*masking_.mask, shape_[3]) : is_past();
    return b_.add(Op::where, {shown, biased(scaled), hidden});
  }

  /// Those that are padding, or that the causal rule drops.
  [[nodiscard]] Value drop_keys(Value scores) const {
    const auto keep = [&](Value kept) {
      scores = b_.add(Op::where, {kept, scores, like(b_, -INFINITY, scores)});
    };
    const Expr keys = b_.shape(node_.operands[1])[1];
    if (keys != shape_[3]) keep(b_.add(Op::lt, {place_along(3), size(keys)}));
    if (node_.integer("causal") != 0) keep(is_past());
    return scores;
  }

  [[nodiscard]] Value is_past() const {
    return b_.add(Op::le, {place_along(3), b_.add(Op::add, {place_along(2), size(first_)})});
  }
  [[nodiscard]] Value place_along(int64_t axis) const {
    return b_.add(Op::iota, {}, {{"axis", axis}}, {DType::i64, shape_});
  }
  [[nodiscard]] Value size(Expr of) const {
    return b_.add(Op::size, {}, {{"of", Shape{of}}}, {DType::i64, shape_});
  }
  [[nodiscard]] Value replaced(Value x, double number, double by) const {
    return b_.add(Op::where, {b_.add(Op::eq, {x, like(b_, number, x)}), like(b_, by, x), x});
  }

  Builder& b_;
  const Node& node_;
  Masking masking_;
  Shape shape_;
  Expr first_;
};

/// left[batch, head, m, k] by right[batch, group, n, k], or by its transpose, with unrounded sums.
Value multiply(Emitter& emitter, Value left, Value right, bool transposed, int64_t tf32) {
  Builder& b = emitter.builder();
  const auto [dtype, shape] = b.type(right);
  const DType wide = compute_type(dtype);
  Shape result = b.shape(left);
  const Expr m = result[1] / shape[1] * result[2], k = result[3];
  const Expr n = result[3] = shape[transposed ? 3 : 2];
  std::vector operands{emitter.dense(left, kLibrary), emitter.dense(right, kLibrary)};
  const Value sums = b.add(Op::matmul,
                           {b.cast(b.reshape(left, {shape[0], shape[1], m, k}), wide),
                            b.cast(transposed ? b.transpose(right) : right, wide)},
                           {{"tf32", tf32}});
  operands.push_back(emitter.result(sums, kLibrary));
  add_call(CublasLtCall{.dtype = dtype,
                        .tf32 = dtype == DType::f32 && tf32 != 0,
                        .batch = shape[0] * shape[1],
                        .m = m,
                        .n = n,
                        .k = k,
                        .a = {.leading = k, .batch_stride = m * k},
                        .b = {.transposed = transposed, .leading = shape[3], .batch_stride = n * k},
                        .widens = wide != dtype},
           std::move(operands), Json::object(), emitter);
  return b.reshape(sums, result);
}

std::vector<Proposal> propose(const Problem& problem) {
  const auto& [region, target, usual, device, are_weights_cached] = problem;
  const std::optional<Value> anchor = region.anchor(Op::attention);
  if (!anchor || !target.limits.empty() || WeightGrid::of(region.graph[*anchor])) return {};
  const Graph& graph = region.graph;
  const Node& node = graph[*anchor];
  const auto& [dtype, shape] = node.type;
  const Shape& key = graph[node.operands[1]].type.shape;
  const Masking masking = Masking::of(graph, node);
  const std::optional<Value> bias = masking.bias;
  const auto [narrower, wider] = std::minmax({key[3].value(), shape[3].value()});
  const Expr scores = shape[0] * shape[1] * shape[2] * key[1];
  if (!is_library_dtype(dtype, target) || wider <= kWidestFusedHead || narrower == 0 ||
      masking.edit || !is_less(0, key[1]) || !key[2].is_constant() ||
      scores.range().max > kMostSlabs * kSlabScores ||
      (bias && size_of(graph[*bias].type.dtype) > size_of(compute_type(dtype)))) {
    return {};
  }
  const int64_t slabs = std::max<int64_t>(tiles_over(scores.range().max, kSlabScores), 1);
  if (slabs > shape[1].range().max) return {};

  // Each score and each weight is written and read once.
  const double bytes = 2. * static_cast<double>(scores.evaluate(usual) *
                                                (size_of(compute_type(dtype)) + size_of(dtype)));
  const double bandwidth = hardware_of(target).rates.bytes_a_microsecond * target.multiprocessors;
  const double launches = kLaunchMicroseconds * static_cast<double>(3 + 4 * slabs);
  return {{{{"slabs", slabs}}, 1.3 * roofline(problem) + bytes / bandwidth + launches}};
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchor(Op::attention).value();
  const Node& node = problem.region.graph[anchor];
  const auto& [dtype, shape] = node.type;
  const int64_t slabs = config.at("slabs"), unit = chunk_of(dtype), tf32 = node.integer("tf32");
  const Ints swap_heads{0, 2, 1, 3};
  const auto aligned = [&](Value heads) {
    const Shape& given = b.shape(heads);
    return b.pad(b.permute(heads, swap_heads),
                 {given[0], given[2], round_up(given[1], unit), round_up(given[3], unit)});
  };
  const Value queries = b.permute(node.operands[0], swap_heads);
  const Value keys = aligned(node.operands[1]), values = aligned(node.operands[2]);
  const Expr count = ceil_div(shape[1], slabs);
  const double times = dtype == DType::f16 ? kHalfScale : 1;

  Values parts;
  for (int64_t number = 0; number < slabs; ++number) {
    const Slab slab(emitter, node, count * number, count, b.shape(keys)[2]);
    const Value products =
        multiply(emitter, slab.rows_of(queries, b.shape(keys)[3]), keys, false, tf32);
    parts.push_back(
        multiply(emitter, b.cast(slab.weigh(products, times), dtype), values, true, tf32));
  }
  Value sums = b.slice(b.slice(b.concat(parts, 2), 2, 0, shape[1]), 3, 0, shape[3]);
  sums = b.add(Op::mul, {sums, like(b, 1 / times, sums)});
  emitter.replace(anchor, b.permute(b.cast(sums, dtype), swap_heads));
}

}  // namespace

const Tactic kAttentionProducts{"attention_products", propose, build};

}  // namespace cupola::cuda
