#include "cuda/tactics/gemm/persistent_input.h"

#include <algorithm>

#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/gemm/channel_parts.h"
#include "cuda/tactics/gemm/persistent_tiling.h"

namespace cupola::cuda {
namespace {

/// The rows of a matmul, in whatever order they lie, if two axes cover them. Tiles go along the one
/// that wastes less of them.
std::optional<PersistentInput> as_rows(Emitter& emitter, Value left, const Planar& planar) {
  const std::optional<Emitter::Strided> view = copyable_view(emitter, left);
  if (!planar.is_pointwise() || !view) return std::nullopt;
  const Shape& shape = emitter.builder().shape(left);
  std::vector<PersistentInput::Axis> axes;  // From the innermost.
  Expr inner = 1;
  for (size_t i = shape.size() - 1; i-- > 0; inner = inner * shape[i]) {
    if (shape[i] == 1) continue;
    if (!axes.empty() && axes.back().size * axes.back().input == view->strides[i]) {
      axes.back().size = axes.back().size * shape[i];
    } else {
      axes.push_back({shape[i], view->strides[i], inner});
    }
  }
  if (axes.size() > 2) return std::nullopt;
  axes.resize(2);
  const auto waste = [](const PersistentInput::Axis& axis) {
    if (!axis.size.is_constant()) return 1.1;
    return static_cast<double>(round_up(axis.size, 128).value()) /
           static_cast<double>(axis.size.value());
  };
  if (waste(axes[1]) < waste(axes[0])) std::swap(axes[0], axes[1]);
  return PersistentInput{planar, *view, axes[1], axes[0]};
}

/// The bound on the corners of the windows that gives `result` of them, from the image's last
/// pixel.
std::optional<int64_t> far_margin(const Window& window, Expr image, Expr result) {
  if (window.stride > kLongestBoxStep || std::max(window.padding, window.span()) > kWidestMargin) {
    return std::nullopt;
  }
  for (int64_t margin = kWidestMargin; margin >= -kWidestMargin; --margin) {
    if ((image + window.padding + margin - 1) / window.stride + 1 == result) return margin;
  }
  return std::nullopt;
}

std::optional<PersistentInput> as_taps(Emitter& emitter, const Planar& planar) {
  const std::optional<Emitter::Strided> view = copyable_view(emitter, planar.image);
  const Shape& image = emitter.builder().shape(planar.image);
  if (!view || may_be_all_padding(planar, image)) return std::nullopt;
  const auto bottom = far_margin(planar.down, image[1], planar.result[1]);
  const auto right = far_margin(planar.along, image[2], planar.result[2]);
  if (!bottom || !right) return std::nullopt;
  return PersistentInput{planar,
                         *view,
                         {},
                         {planar.pixels(), 0, 1},
                         {-planar.along.padding, -planar.down.padding, *right, *bottom}};
}

}  // namespace

std::optional<PersistentInput> PersistentInput::of(Emitter& emitter, Value anchor) {
  const std::optional<Planar> planar = as_planar(emitter, anchor);
  if (!planar || planar->groups != 1) return std::nullopt;
  const std::optional<PersistentInput> rows =
      as_rows(emitter, emitter.graph()[anchor].operands[0], *planar);
  return rows ? rows : as_taps(emitter, *planar);
}

std::vector<PersistentInput> PersistentInput::of_parts(Emitter& emitter, Value anchor) {
  Builder& b = emitter.builder();
  std::optional<Planar> planar = as_planar(emitter, anchor);
  if (!planar || planar->groups != 1 || !planar->is_pointwise() ||
      b.type(planar->image).elements() != planar->pixels() * b.shape(planar->filter)[3]) {
    return {};
  }
  std::vector<PersistentInput> inputs;
  Expr start = 0;
  for (Value part : channel_parts(b, planar->image)) {
    planar->image = part;
    const std::optional<PersistentInput> input = as_rows(emitter, part, *planar);
    const Expr bytes = b.shape(part).back() * size_of(b.dtype(part));
    if (!input || input->lines.size != 1 || !bytes.is_constant() || bytes == 0 ||
        !is_multiple(std::exchange(start, start + bytes), kStepBytes)) {
      return {};
    }
    inputs.push_back(*input);
  }
  return inputs;
}

bool PersistentInput::has_patches() const {
  const Window &down = planar.down, &along = planar.along;
  return down.taps * along.taps > 1 && down.stride == 1 && along.stride == 1;
}

std::string PersistentInput::print(Instantiation& text, const PersistentTiling& t,
                                   int step_bytes) const {
  const Type& image = text.emitter().graph()[planar.image].type;
  const Window &down = planar.down, &along = planar.along;
  const Expr channels = image.shape[3];
  const int64_t step = step_bytes / size_of(image.dtype);
  const bool has_taps = !margins.empty() && !t.patches;
  TensorMap map =
      margins.empty()
          ? boxes_of({lines.input, pixels.input, 1},
                     {image.dtype, {lines.size, pixels.size, channels}}, {t.rows(), step})
          : boxes_of(view.strides, image, {down.reach(t.height()), along.reach(t.width()), step},
                     {down.stride, along.stride, 1});
  map.reads_ahead = channels.value() > step;
  if (has_taps) {
    map.box = {step, t.rows()};
    map.margins = margins;
  }
  std::vector arguments{text.tensor_map(view.operand, std::move(map))};
  if (has_taps) {
    for (int axis : {1, 2})
      arguments.push_back(fmt::format("u32({})", text.size(planar.result[axis])));
  }
  return fmt::format("persistent::{}<{}, {}, {}, {}>{{{}}}", has_taps ? "Taps" : "Boxes",
                     image.dtype, channels, down, along, fmt::join(arguments, ", "));
}

}  // namespace cupola::cuda
