#include "cuda/tactics/depthwise/block.h"

#include <algorithm>

#include "cuda/tactics/common/before_quantizing.h"

namespace cupola::cuda {
namespace {

/// A thread that gathers whole windows for the expansion keeps them in registers.
constexpr int kMostGatheredChunks = 8, kMostGatheredElements = 64;
/// Along one axis. The kernel unrolls them all, so longer filters are left to the stencil.
constexpr int kMostTaps = 9;

bool is_depthwise(const Node& node) {
  return node.op == Op::convolution && node.integer("groups") > 1 &&
         node.type.shape.back() == node.integer("groups");
}

DType operand_type(const Graph& graph, Value anchor) {
  return graph[graph[anchor].operands[0]].type.dtype;
}

/// Whether tensor cores take a layer, in the kind of numbers that the filter has.
bool goes_with_filter(const Graph& graph, Value anchor, const DepthwiseWork& work) {
  const DType dtype = operand_type(graph, anchor);
  return suits_any_atom(graph, anchor) &&
         (is_int8(dtype) ? is_int8(work.dtype) : dtype == work.dtype);
}

/// The one constant that `value` adds to bytes, or subtracts from them, if `op` is what it does.
std::optional<Value> shift_of(const Emitter& emitter, Value value, Op op) {
  const Graph& graph = emitter.graph();
  if (graph[value].op != op || !is_int8(graph[value].type.dtype)) return std::nullopt;
  const Value source = look_through(graph, graph[value].operands[1], [](const Node& node) {
    return node.op == Op::broadcast || node.op == Op::reshape;
  });
  const bool is_one = graph[source].type.elements() == 1 && emitter.is_weight(source);
  return is_one ? std::optional(source) : std::nullopt;
}

/// Integers are padded with a zero point as pad(x - point) + point. The subtraction belongs to the
/// layer before, so it may lie outside the region.
std::optional<DepthwiseBlock> find_filter(Value anchor, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Values operands = b[anchor].operands;
  const DType dtype = b.dtype(operands[0]);
  const Shape& padding = b[anchor].sizes("padding");
  const std::optional<Value> point =
      padding == Shape(padding.size()) ? shift_of(emitter, operands[0], Op::add) : std::nullopt;
  const std::optional<Planar> planar = as_planar(
      emitter, point ? b.clone(b[anchor], {b[operands[0]].operands[0], operands[1]}) : anchor);
  const bool has_type = is_int8(dtype) || is_half(dtype) || dtype == DType::f32;
  if (!planar || !has_type || b.shape(planar->filter)[3] != 1 ||
      planar->groups % std::min<int64_t>(chunk_of(dtype), 8) != 0 ||
      std::max(planar->down.taps, planar->along.taps) > kMostTaps) {
    return std::nullopt;
  }
  Value expanded = look_through_reshapes(b.graph(), planar->image);
  const bool is_centred = point && shift_of(emitter, expanded, Op::sub) != point;
  if (point && !is_centred) expanded = look_through_reshapes(b.graph(), b[expanded].operands[0]);
  const Shape image = b.shape(planar->image);
  return DepthwiseBlock{
      .work = {*planar, dtype, dtype, dtype},
      .expanded = expanded,
      .filtered = anchor,
      .expansion = {b.reshape(expanded, {1, image[0] * image[1] * image[2], image[3]}), 0},
      .zero_point = point,
      .is_centred = is_centred};
}

bool add_expansion(DepthwiseBlock& block, Value anchor, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  DepthwiseWork& work = block.work;
  const std::optional<Planar> planar = as_planar(emitter, anchor);
  const std::optional<Value> inner =
      is_int8(work.dtype) ? before_quantizing(emitter.builder(), block.expanded) : block.expanded;
  const std::optional<int> ops = inner ? activation_ops(emitter, *inner, anchor) : std::nullopt;
  if (!planar || !ops || planar->groups != 1 || !goes_with_filter(graph, anchor, work) ||
      planar->result[3] != work.planar.groups || block.is_centred) {
    return false;
  }
  block.inner = inner.value();
  block.expansion = factors_of(emitter, anchor);
  const Expr depth = graph[block.expansion.right].type.shape[2];
  work.input = operand_type(graph, anchor);
  work.input_chunks = static_cast<int>(tiles_over(depth.value(), chunk_of(work.input)));
  work.inner_ops = *ops;
  return true;
}

bool add_projection(DepthwiseBlock& block, Value anchor, const Region& region, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const std::optional<Planar> planar = as_planar(emitter, anchor);
  if (!planar || planar->groups != 1 || !planar->is_pointwise() ||
      !goes_with_filter(graph, anchor, block.work) ||
      planar->pixels() != block.work.planar.pixels() ||
      graph[planar->filter].type.shape[3] != block.work.planar.groups) {
    return false;
  }
  block.filtered = look_through_reshapes(graph, planar->image);
  block.projection = planar->filter;
  block.work.projected = static_cast<int>(planar->result[3].value());
  return ends_in(emitter, region.graph.outputs, anchor);
}

/// Settles how the input is fetched, if it can be. Bytes often come in odd multiples of eight.
bool find_input(DepthwiseBlock& block, const Emitter& emitter) {
  DepthwiseWork& work = block.work;
  const int64_t chunk = chunk_of(work.input);
  const auto lies_in = [&](int64_t run) {
    return is_in_memory(lower_factor(emitter, block.expansion.left, run));
  };
  work.input_in_memory = lies_in(chunk);
  const bool in_halves = !work.input_in_memory && is_int8(work.input) && lies_in(chunk / 2);
  block.input_run = in_halves ? chunk / 2 : chunk;
  work.input_in_memory |= in_halves;
  const int64_t most = std::min<int64_t>(kMostGatheredChunks, kMostGatheredElements / chunk);
  return work.input_in_memory || (0 < work.input_chunks && work.input_chunks <= most);
}

}  // namespace

std::optional<DepthwiseBlock> find_depthwise_block(const Region& region, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const Values anchors = region.anchors();
  const auto middle =
      std::ranges::find_if(anchors, [&](Value v) { return is_depthwise(graph[v]); });
  if (middle == anchors.end() || middle - anchors.begin() > 1 || anchors.end() - middle > 2) {
    return std::nullopt;
  }
  std::optional<DepthwiseBlock> block = find_filter(*middle, emitter);
  if (!block) return std::nullopt;
  block->filtered = region.graph.outputs[0];
  const bool expands = middle != anchors.begin(), projects = middle + 1 != anchors.end();
  if ((expands && !add_expansion(*block, anchors.front(), emitter)) ||
      (projects ? !add_projection(*block, anchors.back(), region, emitter)
                : region.graph.outputs.size() != 1)) {
    return std::nullopt;
  }
  DepthwiseWork& work = block->work;
  work.filtered = graph[block->filtered].type.dtype;
  block->outer = before_quantizing(emitter.builder(), block->filtered).value_or(block->filtered);
  const std::optional<int> ops = activation_ops(emitter, block->outer, *middle);
  if (!ops || (!is_int8(work.dtype) && work.filtered != work.dtype)) return std::nullopt;
  work.outer_ops = *ops;
  return find_input(*block, emitter) ? block : std::nullopt;
}

}  // namespace cupola::cuda
