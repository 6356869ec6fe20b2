// The form of a product for Hopper, where the left factor lies in memory and the right one is a
// weight: kernels/patch.cuh.

#include <algorithm>

#include "cuda/tactics/patch_tiling.h"

namespace cupola::cuda {
namespace {

/// Where the copy engine can find the image.
std::optional<Emitter::Strided> place_image(const Planar& planar, Emitter& emitter) {
  std::optional<Emitter::Strided> view = emitter.view(planar.image);
  const auto& [dtype, shape] = emitter.graph()[planar.image].type;
  if (!view || view->strides[3] != 1 || !is_multiple(view->operand.offset, kAlignment)) {
    return std::nullopt;
  }
  for (int axis = 0; axis < 3; ++axis) {
    Expr& stride = view->strides[axis];
    if (shape[axis] == 1) stride = chunk_of(dtype);
    // A map cannot be empty, as an image whose padding alone gives a result would be.
    const bool may_be_empty = shape[axis].range().min == 0 && planar.result[axis].range().min > 0;
    if (!is_multiple(stride, chunk_of(dtype)) || stride == 0 || is_less(stride, 0) ||
        may_be_empty) {
      return std::nullopt;
    }
  }
  return view;
}

PatchWork work_of(const Product& product, const Planar& planar, const Graph& graph) {
  const auto& [dtype, filter] = graph[planar.filter].type;
  const int64_t bytes = filter[3].value() * size_of(dtype);
  // Shorter steps spare a filter with many taps from multiplying zeros.
  int step_bytes = 128;
  const bool has_taps = planar.down.taps * planar.along.taps > 1;
  while (step_bytes > 32 && !product.norm &&
         (bytes <= step_bytes / 2 || (has_taps && bytes % step_bytes != 0))) {
    step_bytes /= 2;
  }
  return {planar, step_bytes, static_cast<int>(tiles_over(bytes, step_bytes)),
          product.norm.has_value()};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  if (setting.target.capability() != 90) return {};
  const std::optional<Planar> planar = as_planar(emitter, product.anchor);
  if (!planar || planar->groups != 1 || !place_image(*planar, emitter)) return {};
  return offer_tilings(work_of(product, *planar, emitter.graph()), setting);
}

std::string map_image(const PatchWork& work, const PatchTiling& t, Instantiation& text) {
  const Planar& planar = work.planar;
  const auto [operand, strides] = place_image(planar, text.emitter()).value();
  const auto& [dtype, shape] = text.emitter().graph()[planar.image].type;
  const PatchLayout layout(work, t);
  return text.tensor_map(
      operand, {.dtype = dtype,
                .sizes = {shape.rbegin(), shape.rend()},
                .strides = {strides.rbegin(), strides.rend()},
                .box = {work.step_bytes / size_of(dtype), layout.width, layout.height, 1},
                .steps = {1, planar.along.stride, planar.down.stride / layout.line_step, 1}});
}

/// The weights stay as they lie, unless they need padding. The axes of the map interleave them.
std::string map_filter(const PatchWork& work, const PatchTiling& t, Instantiation& text) {
  Builder& b = text.emitter().builder();
  auto [dtype, shape] = b.type(work.planar.filter);
  const int64_t step = work.step_bytes / size_of(dtype);
  shape[0] = round_up(shape[0], 16);
  shape[3] = round_up(shape[3], shape[1] * shape[2] == 1 ? chunk_of(dtype) : step);
  const Expr depth = shape[1] * shape[2] * shape[3];
  return text.tensor_map(text.emitter().dense(b.pad(work.planar.filter, shape)),
                         {.dtype = dtype,
                          .sizes = {depth, 2, 4, 2, shape[0] / 16},
                          .strides = {1, depth, depth * 4, depth * 2, depth * 16},
                          .box = {step, 2, 4, 2, t.columns / 16},
                          .steps = {1, 1, 1, 1, 1}});
}

Member print(const Product& product, const Json& tiling, Instantiation& text,
             const Problem& problem) {
  const auto t = tiling.get<PatchTiling>();
  const Graph& graph = text.emitter().graph();
  const PatchWork work = work_of(product, as_planar(text.emitter(), product.anchor).value(), graph);
  const Planar& planar = work.planar;
  const Footprint footprint = t.footprint(work, problem.target);
  const Expr columns = planar.result[3], tiles = planar.tiles(t.height, t.width);
  const auto& [dtype, filter] = graph[planar.filter].type;
  text.config(dtype,
              {{"kDown", planar.down},
               {"kAlong", planar.along},
               {"kChannels", filter[3]},
               {"kResultColumns", columns},
               {"kTileHeight", t.height},
               {"kTileWidth", t.width},
               {"kColumns", t.columns},
               {"kRowCrews", t.row_crews},
               {"kColumnCrews", t.column_crews},
               {"kDepthCrews", 1},
               {"kSplit", t.split},
               {"kStepBytes", work.step_bytes},
               {"kStages", t.stages},
               {"kThreads", 128 * t.row_crews * t.column_crews},
               {"kSharedBytes", footprint.shared_bytes},
               {"kReadOnce", tiles.evaluate(problem.usual) <= kFewReaders}},
              t.columns / t.column_crews);

  const Expr slices = ceil_div(columns, t.columns);
  const std::vector sizes{text.size(planar.result[1]), text.size(planar.result[2])};
  const std::vector arguments{
      map_image(work, t, text), map_filter(work, t, text),
      print_sequel(text, product, {product.outputs, 1, 1, planar.pixels(), columns}, t.split,
                   slices)};
  return {tiles * slices * t.split, footprint,
          fmt::format("patch::Block<Config, Epilogue, Norm>(block, {{{}}}).run({}, trigger)",
                      fmt::join(sizes, ", "), fmt::join(arguments, ", "))};
}

}  // namespace

const Form kPatchForm{"patch", offer, print};

}  // namespace cupola::cuda
