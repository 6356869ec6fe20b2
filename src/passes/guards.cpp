#include "passes/guards.h"

#include <cfloat>
#include <cmath>

#include "ir/analysis.h"

namespace cupola {
namespace {

Value over_all(Builder& b, Op combine, Value x) {
  const int rank = b.type(x).rank();
  return rank == 0 ? x : b.reshape(b.reduce(combine, x, identity_order(rank)), {});
}

Value with_number(Builder& b, Op op, Value x, double number) {
  return b.add(op, {x, b.literal(number, b.type(x))});
}

Value is_at_least(Builder& b, Value x, double bound) {
  return b.add(Op::le, {b.literal(bound, b.type(x)), x});
}

/// The sum of a vector, in each of its places.
Value total(Builder& b, Value vector) {
  return b.broadcast(b.reduce(Op::add, vector, {0}), b.shape(vector));
}

/// By how much the squares of `x` add up to more than `times` those of the weights. Taking each
/// channel's share off first lets all of a guard's sums share one region, and so keeps refit quick.
Value excess(Builder& b, Value x, const Channels& weights, double times) {
  const Value wide = b.cast(x, DType::f64);
  const Value share = with_number(b, Op::mul, weights.mean_square, times);
  return total(b, b.add(Op::sub, {b.add(Op::mul, {wide, wide}), share}));
}

Channels with_mean_square(Builder& b, Value norms, Value sums, int64_t depth) {
  const auto count = static_cast<double>(b.shape(norms)[0].value());
  return {norms, sums, with_number(b, Op::div, total(b, b.add(Op::mul, {norms, norms})), count),
          depth};
}

}  // namespace

bool assume(Rewriter& b, const PassContext& context, Value condition) {
  const Value all = over_all(b, Op::bit_and, condition);
  if (!context.holds(extract(b.graph(), {all}, [](Value) { return false; }).graph)) return false;
  b.assume(all);
  return true;
}

Channels Channels::of(Builder& b, Value weights) {
  weights = look_through(b.graph(), weights, [](const Node& node) {
    return node.op == Op::permute && node.sizes("order")[0] == 0;
  });
  const Value wide = b.cast(weights, compute_type(b.dtype(weights)));
  Ints axes = identity_order(b.type(weights).rank());
  axes.erase(axes.begin());
  const Shape vector{b.shape(weights)[0]};
  const auto sum = [&](Value x) {
    return b.cast(b.reshape(b.reduce(Op::add, x, axes), vector), DType::f64);
  };
  const Value squares = sum(b.add(Op::mul, {wide, wide})), sums = sum(wide);
  return with_mean_square(b, b.add(Op::sqrt, {squares}), sums,
                          element_count(std::span(b.shape(weights)).subspan(1)).value());
}

Channels Channels::times(Builder& b, Value scale) const {
  const Value size = b.add(Op::abs, {b.cast(scale, DType::f64)});
  const Value scaled_sums = b.add(Op::mul, {sums, size});
  return with_mean_square(b, b.add(Op::mul, {norms, size}), scaled_sums, depth);
}

Value rounds_well(Builder& b, const Channels& weights, DType dtype, std::optional<Value> is_dead) {
  // The norm of a channel whose weights are all the least normal number.
  const double least = least_normal_of(dtype) * std::sqrt(static_cast<double>(weights.depth));
  Value fits = b.add(Op::bit_or, {is_at_least(b, weights.norms, least / 2),
                                  with_number(b, Op::eq, weights.norms, 0)});
  if (is_dead) {
    const Value is_negligible = is_at_least(b, weights.mean_square, 16 * least * least);
    fits = b.add(Op::bit_or, {fits, b.add(Op::bit_and, {*is_dead, is_negligible})});
  }
  fits = b.add(Op::bit_and, {fits, with_number(b, Op::le, weights.norms, greatest_of(dtype))});
  if (!is_half(dtype)) return fits;
  // The sums of random weights are as large as their norms, and those of trained ones a fifth or
  // more.
  return b.add(Op::bit_and, {fits, is_at_least(b, excess(b, weights.sums, weights, 1. / 256), 0)});
}

Value is_modest(Builder& b, Value bias, const Channels& weights, double times) {
  return with_number(b, Op::le, excess(b, bias, weights, times * times), 0);
}

Value is_within(Builder& b, Value x, double bound) {
  return with_number(b, Op::le, b.add(Op::abs, {x}), bound);
}

double greatest_of(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? 448 : 57344;
  if (is_half(dtype)) return dtype == DType::f16 ? 0x1.ffcp15 : 0x1.fep127;
  return dtype == DType::f32 ? FLT_MAX : DBL_MAX;
}

double least_normal_of(DType dtype) {
  return dtype == DType::f16 ? 0x1p-14 : dtype == DType::f64 ? DBL_MIN : FLT_MIN;
}

}  // namespace cupola
