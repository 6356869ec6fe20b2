#include "cuda/tactics/maps.h"

#include "cuda/jit/parts.h"

namespace cupola::cuda {

std::optional<Emitter::Strided> copyable_view(Emitter& emitter, Value value) {
  std::optional<Emitter::Strided> view = emitter.view(value);
  const auto& [dtype, shape] = emitter.graph()[value].type;
  if (!view || view->strides.back() != 1 || !is_multiple(view->operand.offset, kAlignment)) {
    return std::nullopt;
  }
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
    const Expr stride = view->strides[axis];
    if (shape[axis] != 1 && (!is_multiple(stride, chunk_of(dtype)) || is_less(stride, 1))) {
      return std::nullopt;
    }
  }
  return view;
}

std::string map_boxes(Instantiation& text, const Emitter::Strided& view, const Type& type,
                      const Ints& box, const Ints& steps) {
  const auto inner_first = []<class Axes>(const Axes& axes) {
    Axes four(axes.rbegin(), axes.rend());
    four.resize(4, 1);
    return four;
  };
  TensorMap map{0,
                type.dtype,
                inner_first(type.shape),
                inner_first(view.strides),
                inner_first(box),
                inner_first(steps)};
  for (size_t axis = 1; axis < 4; ++axis) {
    if (map.sizes[axis] == 1) map.strides[axis] = chunk_of(type.dtype);
  }
  return text.tensor_map(view.operand, std::move(map));
}

std::string map_interleaved(Instantiation& text, Value filter, int64_t step, int columns) {
  Builder& b = text.emitter().builder();
  auto [dtype, shape] = b.type(filter);
  shape[0] = round_up(shape[0], 16);
  shape[3] = round_up(shape[3], shape[1] * shape[2] == 1 ? chunk_of(dtype) : step);
  const Expr depth = shape[1] * shape[2] * shape[3];
  return text.tensor_map(text.emitter().dense(b.pad(filter, shape)),
                         {.dtype = dtype,
                          .sizes = {depth, 2, 4, 2, shape[0] / 16},
                          .strides = {1, depth, depth * 4, depth * 2, depth * 16},
                          .box = {step, 2, 4, 2, columns / 16},
                          .steps = {1, 1, 1, 1, 1}});
}

}  // namespace cupola::cuda
