#include "cuda/tactics/attention/operands.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/jit/parts.h"
#include "cuda/tactics/common/tensor_maps.h"

namespace cupola::cuda {

using Strided = Emitter::Strided;

Strided place_heads(Value value, AttentionTiling::Form form, Emitter& emitter) {
  using enum AttentionTiling::Form;
  Type type = emitter.graph()[value].type;
  if (form != fma) {
    type.shape[3] = round_up(type.shape[3], chunk_of(type.dtype));
    value = emitter.builder().pad(value, type.shape);
  }
  const auto is_aligned = [&](Expr bytes) { return form == fma || is_multiple(bytes, kAlignment); };
  const auto view = form == wgmma ? copyable_view(emitter, value) : emitter.view(value);
  if (view && (view->strides[3] == 1 || type.shape[3] == 1) && is_aligned(view->operand.offset) &&
      std::all_of(view->strides.begin(), view->strides.end() - 1,
                  [&](Expr stride) { return is_aligned(stride * size_of(type.dtype)); })) {
    return *view;
  }
  return {emitter.dense(value), dense_strides(type.shape)};
}

Strided place_mask(Value value, Emitter& emitter) {
  if (const std::optional<Strided> view = emitter.view(value)) return *view;
  const Value source = look_through(emitter.graph(), value,
                                    [](const Node& node) { return node.op == Op::broadcast; });
  const Shape shape = emitter.graph()[source].type.shape;
  Strided mask{emitter.dense(source), dense_strides(shape)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) mask.strides[axis] = 0;
  }
  return mask;
}

MaskLayout layout_of(const Strided& mask, const Type& type) {
  const auto bytes = static_cast<int>(size_of(type.dtype));
  const auto is_even = [](Expr size) { return is_multiple(size, 2); };
  const bool in_pairs = bytes <= 2 && mask.strides[3] == 1 && is_even(type.shape[3]) &&
                        is_multiple(mask.operand.offset, int64_t{2} * bytes) &&
                        std::all_of(mask.strides.begin(), mask.strides.end() - 1, is_even);
  return {.bytes = bytes,
          .by_head = mask.strides[1] != 0,
          .by_query = mask.strides[2] != 0,
          .run = in_pairs ? 2 : 1};
}

std::string pass_tensor(Instantiation& text, const Strided& tensor, std::string_view type,
                        int axes) {
  std::vector fields{text.pointer(fmt::format("const {}", type), tensor.operand)};
  for (int axis = 0; axis < axes; ++axis) fields.push_back(text.size(tensor.strides[axis]));
  return fmt::format("{{{}}}", fmt::join(fields, ", "));
}

std::string spell(double value) {
  return std::isfinite(value)
             ? fmt::format("{:#}", value)
             : fmt::format("__longlong_as_double({})", std::bit_cast<int64_t>(value));
}

}  // namespace cupola::cuda
