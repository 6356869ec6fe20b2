#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A convolution by a constant filter, and its bias, which nothing but one sum reads.
struct Branch {
  Value convolution;
  std::optional<Value> bias;
};

/// Where the filter of `small` lies within that of `large`, if the two read the same places.
std::optional<Shape> nesting(const Builder& b, const Node& large, const Node& small) {
  for (const char* name : {"dilations", "groups", "strides", "tf32"}) {
    if (large.attributes.at(name) != small.attributes.at(name)) return std::nullopt;
  }
  if (large.operands[0] != small.operands[0]) return std::nullopt;
  const Shape &outer = b.shape(large.operands[1]), &inner = b.shape(small.operands[1]);
  Shape low(outer.size());
  for (size_t axis = 1; axis + 1 < outer.size(); ++axis) {
    const Expr shift = large.sizes("padding")[axis - 1] - small.sizes("padding")[axis - 1];
    const Expr dilation = large.sizes("dilations")[axis - 1];
    low[axis] = shift / dilation;
    const bool fits = is_less(-1, shift) && is_less(low[axis] + inner[axis] - 1, outer[axis]);
    if (!fits || !is_multiple(shift, dilation)) return std::nullopt;
  }
  return low;
}

/// Widens a constant. One that was folded is taken from before its rounding.
Value unrounded(Builder& b, Value value) {
  const DType wide = compute_type(b.dtype(value));
  const bool was_wide = b[value].op == Op::cast && b.dtype(b[value].operands[0]) == wide;
  return was_wide ? b[value].operands[0] : b.cast(value, wide);
}

std::optional<Branch> merge(Rewriter& b, const PassContext& context, const Branch& large,
                            const Branch& small) {
  const Node &outer = b[large.convolution], &inner = b[small.convolution];
  const std::optional<Shape> low = nesting(b, outer, inner);
  if (!low) return std::nullopt;
  const DType dtype = outer.type.dtype;
  const Value filter = unrounded(b, outer.operands[1]);
  const Value placed =
      b.add(Op::pad, {unrounded(b, inner.operands[1])}, {{"low", *low}}, b.type(filter));
  Values sums{b.add(Op::add, {filter, placed})};
  if (large.bias && small.bias) {
    sums.push_back(b.add(Op::add, {unrounded(b, *large.bias), unrounded(b, *small.bias)}));
  }
  const auto fits = [&](Value sum) {
    return assume(b, context, is_within(b, sum, greatest_of(DType::f16)));
  };
  if (context.stored_as(dtype) == DType::f16 && !std::ranges::all_of(sums, fits))
    return std::nullopt;
  const std::optional<Value> one_bias = large.bias ? large.bias : small.bias;
  return Branch{b.clone(outer, {outer.operands[0], b.cast(sums[0], dtype)}),
                sums.size() > 1 ? b.cast(sums[1], dtype) : one_bias};
}

}  // namespace

Graph merge_parallel_convolutions(const Graph& graph, const PassContext& context) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  std::map<Value, Branch> branches;  // By value in the old graph.

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Values& old = graph[b.current()].operands;
    const auto branch = [&](Value value) {
      const auto found = branches.find(value);
      return found == branches.end() || users[value].size() > 1 ? nullptr : &found->second;
    };
    if (node.op == Op::convolution && constants[old[1]] && is_float(node.type.dtype) &&
        !multiplies_narrow(b.graph(), node)) {
      return (branches[b.current()] = {b.clone(node, node.operands), std::nullopt}).convolution;
    }
    if (node.op != Op::add || !branch(old[0])) return std::nullopt;

    const Branch first = *branch(old[0]);
    if (const Branch* second = branch(old[1])) {
      std::optional<Branch> sum = merge(b, context, first, *second);
      if (!sum) sum = merge(b, context, *second, first);
      if (!sum) return std::nullopt;
      branches[b.current()] = *sum;
      if (!sum->bias) return sum->convolution;
      return b.add(Op::add, {sum->convolution, b.broadcast(*sum->bias, node.type.shape)});
    }
    if (!first.bias && constants[look_through_views(graph, old[1])] &&
        varies_by_channel_only(graph, old[1])) {
      branches[b.current()] = {first.convolution, channel_vector(b, node.operands[1])};
    }
    return std::nullopt;
  });
}

}  // namespace cupola
