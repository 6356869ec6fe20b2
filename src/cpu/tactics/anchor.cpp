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

}  // namespace

std::vector<Proposal> propose_for(Op op, const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(op);
  const Graph& graph = problem.region.graph;
  if (!anchor || (!is_float(graph[*anchor].type.dtype) && has_program(graph))) return {};
  return {{Json::object(), roofline(problem) + kLaunchMicroseconds}};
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
  if (!is_half(node.type.dtype)) return emitter.result(anchor);

  Values operands = node.operands;
  for (Value& operand : operands) {
    if (is_half(builder.dtype(operand))) operand = builder.cast(operand, DType::f32);
  }
  const Value wide = builder.clone(node, std::move(operands));
  emitter.replace(anchor, builder.cast(wide, node.type.dtype));
  return emitter.result(wide);
}

}  // namespace cupola::cpu
