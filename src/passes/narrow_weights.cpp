#include "passes/narrow_weights.h"

#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// [..., K] as [..., K / group, group].
Value in_groups(Builder& b, Value value, int64_t group) {
  Shape shape = b.shape(value);
  shape.back() = shape.back() / group;
  shape.emplace_back(group);
  return b.reshape(value, shape);
}

/// The element at `place` in each group.
Value one_of_each(Builder& b, Value value, int64_t group, int64_t place) {
  const Value groups = in_groups(b, value, group);
  const Shape& shape = b.shape(groups);
  return b.reshape(b.slice(groups, b.type(value).rank(), place, 1),
                   {shape.begin(), shape.end() - 1});
}

bool repeats_in_groups(Builder& b, Value part, int64_t group) {
  const Value source = look_through_views(b.graph(), part);
  if (b[source].op == Op::literal && source == look_through(b.graph(), part, is_unpadded_view)) {
    return true;
  }
  const auto view =
      strided_view(b.graph(), in_groups(b, part, group), [&](Value v) { return v == source; });
  return view && view->strides.back() == 0;
}

int64_t widest_group(Builder& b, const Values& parts, int64_t depth) {
  for (int64_t group = depth; group > 1; --group) {
    const auto repeats = [&](Value part) { return repeats_in_groups(b, part, group); };
    if (depth % group == 0 && std::ranges::all_of(parts, repeats)) return group;
  }
  return 1;
}

}  // namespace

std::optional<NarrowWeights> as_narrow_weights(Builder& b, Value factor) {
  const std::optional<Dequantized> found = as_dequantized_weights(b, factor);
  if (!found || !b.shape(factor).back().is_constant()) return std::nullopt;
  const bool is_packed = b[look_through_views(b.graph(), found->stored)].op == Op::nibbles;
  const int64_t group = widest_group(b, found->parts(), b.shape(factor).back().value());
  const auto by_group = [&](Value part) {
    return one_of_each(b, b[part].op == Op::literal ? widened(b, part) : part, group, 0);
  };
  NarrowWeights weights{found->stored, is_packed ? 4 : 8, group};
  if (found->zero) weights.zero = by_group(*found->zero);
  if (found->offset) weights.offset = by_group(*found->offset);
  for (Value scale : found->scales) {
    const Value own = by_group(scale);
    weights.scale =
        weights.scale
            ? b.add(Op::mul, {b.cast(*weights.scale, DType::f32), b.cast(own, DType::f32)})
            : own;
  }
  return weights;
}

Value pack_nibbles(Builder& b, Value values) {
  if (b[values].op == Op::nibbles) return b[values].operands[0];
  const Value low = one_of_each(b, values, 2, 0), high = one_of_each(b, values, 2, 1);
  return b.add(Op::bit_or, {b.add(Op::bit_and, {low, b.literal(15, b.type(low))}),
                            b.add(Op::shift_left, {high, b.literal(4, b.type(high))})});
}

}  // namespace cupola
