#include "cpu/tactics/anchor.h"

#include "fuse/program.h"

namespace cupola::cpu {
namespace {

/// Whether `view` is as contiguous as asked. An axis of size 1 is, and gets a stride that says so.
bool settle(Emitter::Strided& view, const Shape& shape, Contiguous contiguous) {
  const auto has_unit_stride = [&](size_t axis) {
    if (shape[axis] == 1) view.strides[axis] = 1;
    return view.strides[axis] == 1;
  };
  return contiguous == Contiguous::none || has_unit_stride(shape.size() - 1) ||
         (contiguous == Contiguous::either_of_last_two && has_unit_stride(shape.size() - 2));
}

Emitter::Strided copy(Emitter& emitter, Value value, DType dtype) {
  const Shape& shape = emitter.graph()[value].type.shape;
  Emitter::Strided view{emitter.dense(emitter.builder().cast(value, dtype)), dense_strides(shape)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) view.strides[axis] = 0;
  }
  return view;
}

/// Has `value`, and the scale and bias after it, computed from `wide`. Eager too rounds after
/// those.
void round_late(Emitter& emitter, const std::vector<Values>& users, Value value, Value wide) {
  Builder& b = emitter.builder();
  emitter.replace(value, b.cast(wide, b.dtype(value)));
  if (users[value].size() != 1 || users[value][0] == kResult) return;
  const Node& user = b[users[value][0]];
  if (user.op != Op::add && user.op != Op::mul) return;
  const Value other = user.operands[user.operands[0] == value ? 1 : 0];
  const Value widened = b[other].op == Op::literal ? b.literal(b[other].real("value"), b.type(wide))
                                                   : b.cast(other, DType::f32);
  round_late(emitter, users, users[value][0], b.add(user.op, {wide, widened}));
}

/// The floats that hold every sum of a product of eight-bit integers. None if a sum could wrap, or
/// if widening the factors would cost more than it saves.
std::optional<DType> exact_floats(const Graph& graph, const Node& node) {
  constexpr int64_t kLargestProduct = 255 * 128, kShortest = 32, kLeastWork = 1 << 18;
  const bool is_product = node.op == Op::matmul || node.op == Op::convolution;
  if (!is_product || !is_int8(graph[node.operands[0]].type.dtype)) return std::nullopt;
  const std::span<const Expr> weights = graph[node.operands[1]].type.shape;
  const int64_t depth =
      element_count(node.op == Op::matmul ? weights.last(1) : weights.subspan(1)).range().max;
  if (depth < kShortest || depth > INT32_MAX / kLargestProduct) return std::nullopt;
  if (node.type.elements().range().max < kLeastWork / depth) return std::nullopt;
  return depth * kLargestProduct <= 1 << 24 ? DType::f32 : DType::f64;
}

}  // namespace

DType task_type(const Graph& graph, const Node& anchor) {
  return exact_floats(graph, anchor).value_or(compute_type(anchor.type.dtype));
}

std::vector<Proposal> propose_for(Op op, const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(op);
  const Graph& graph = problem.region.graph;
  if (!anchor || (!is_float(task_type(graph, graph[*anchor])) && has_program(graph))) return {};
  return {{Json::object(), kLaunchMicroseconds}};
}

Emitter::Strided strided(Emitter& emitter, Value value, DType dtype, Contiguous contiguous) {
  const Graph& graph = emitter.graph();
  const Type& type = graph[value].type;
  if (type.dtype == dtype) {
    std::optional<Emitter::Strided> view = emitter.view(value);
    if (view && settle(*view, type.shape, contiguous)) return *view;
  }
  const Value source = look_through(graph, value, [&](const Node& node) {
    return node.op == Op::broadcast &&
           (contiguous == Contiguous::none ||
            graph[node.operands[0]].type.shape.back() == type.shape.back());
  });
  Emitter::Strided view = copy(emitter, source, dtype);
  settle(view, type.shape, contiguous);
  return view;
}

Operand computed_result(Emitter& emitter, Value anchor) {
  Builder& builder = emitter.builder();
  const Node& node = builder[anchor];
  if (const std::optional<DType> exact = exact_floats(emitter.graph(), node)) {
    const Value sums = builder.clone(
        node, {builder.cast(node.operands[0], *exact), builder.cast(node.operands[1], *exact)});
    emitter.replace(anchor, builder.cast(sums, node.type.dtype));
    return emitter.result(sums);
  }
  if (!is_half(node.type.dtype)) return emitter.result(anchor);

  const std::vector<Values> users = users_of(emitter.graph());
  Values operands = node.operands;
  for (Value& operand : operands) {
    if (is_half(builder.dtype(operand))) operand = builder.cast(operand, DType::f32);
  }
  const Value wide = builder.clone(node, std::move(operands));
  round_late(emitter, users, anchor, wide);
  return emitter.result(wide);
}

}  // namespace cupola::cpu
