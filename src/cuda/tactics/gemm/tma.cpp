// The form of a product for Hopper, where the left factor lies in memory and the right one is a
// weight: kernels/gemm/tma.cuh.

#include <algorithm>

#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/gemm/fold_norm.h"
#include "cuda/tactics/gemm/tma_tiling.h"

namespace cupola::cuda {
namespace {

/// A layer with taps that takes this many microseconds wants wide tiles.
constexpr double kLongWithTaps = 5;
/// In bytes of one tap's weights. Up to this, steps twice as long serve as well.
constexpr int kWidestLongStep = 2048;

bool has_taps(const Planar& planar) { return planar.down.taps * planar.along.taps > 1; }

TmaWork work_of(const Product& product, Planar planar, const Graph& graph, int step_bytes) {
  planar.result[3] = planar.result[3] * product.layers();
  const auto& [dtype, filter] = graph[planar.filter].type;
  const int64_t bytes = filter[3].value() * size_of(dtype);
  // Shorter steps spare a filter with many taps from multiplying zeros.
  while (step_bytes > 32 && !product.takes_moments() &&
         (bytes <= step_bytes / 2 || (has_taps(planar) && bytes % step_bytes != 0))) {
    step_bytes /= 2;
  }
  return {planar, *atom_for(graph, graph[product.anchor]), step_bytes,
          static_cast<int>(tiles_over(bytes, step_bytes)), product.norm.has_value()};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  if (!hardware_of(setting.target()).has.wgmma) return {};
  const std::optional<Planar> planar = as_planar(emitter, product.anchor);
  if (!planar || planar->groups != 1 || !copyable_view(emitter, planar->image) ||
      may_be_all_padding(*planar, emitter.builder().shape(planar->image)) ||
      !packs_in_tiles(emitter.graph(), product, 16)) {
    return {};
  }
  const TmaWork work = work_of(product, *planar, emitter.graph(), kStepBytes);
  std::vector<Offer> offers = offer_tilings(work, setting);
  // A stage has every tap's weights, so those of a wide tile make a ring only in shorter steps.
  for (int bytes = work.step_bytes / 2;
       bytes >= 32 && has_taps(*planar) && setting.roofline > kLongWithTaps; bytes /= 2) {
    for (Offer& each : offer_tilings(work_of(product, *planar, emitter.graph(), bytes), setting)) {
      if (each.columns * bytes > kWidestLongStep) offers.push_back(std::move(each));
    }
  }
  std::erase_if(offers, [&](const Offer& each) {
    return !shares_evenly(product, each.columns / each.tiling.get<TmaTiling>().column_groups);
  });
  return offers;
}

Member print(const Product& product, const Json& tiling, Instantiation& text,
             const Problem& problem) {
  const auto t = tiling.get<TmaTiling>();
  const Graph& graph = text.emitter().graph();
  const TmaWork work =
      work_of(product, as_planar(text.emitter(), product.anchor).value(), graph, t.step_bytes);
  const Planar& planar = work.planar;
  const Footprint footprint = t.footprint(work, problem.target);
  const Expr columns = planar.result[3] / product.layers(), tiles = planar.tiles(t.height, t.width);
  const auto& [dtype, filter] = graph[planar.filter].type;
  const PatchLayout layout(work, t);
  text.config(work.atom,
              t.roles(work).constants({{"kDown", planar.down},
                                       {"kAlong", planar.along},
                                       {"kChannels", filter[3]},
                                       {"kResultColumns", columns},
                                       {"kTileHeight", t.height},
                                       {"kTileWidth", t.width},
                                       {"kColumns", t.columns},
                                       {"kRowGroups", t.row_groups},
                                       {"kColumnGroups", t.column_groups},
                                       {"kDepthGroups", 1},
                                       {"kSplit", t.split},
                                       {"kStepBytes", work.step_bytes},
                                       {"kStages", t.stages},
                                       {"kThreads", 128 * t.row_groups * t.column_groups},
                                       {"kPlanes", layout.planes},
                                       {"kLineStep", layout.line_step},
                                       {"kPatchHeight", layout.height},
                                       {"kPatchWidth", layout.width},
                                       {"kReadOnce", are_read_once(tiles, problem)}}),
              t.shared(work), wgmmas_for(work.atom, {.columns = t.columns / t.column_groups}));

  const Expr slices = ceil_div(planar.result[3], t.columns);
  const int box = product.partner ? t.columns / t.column_groups / 2 : t.columns;
  const int64_t step = work.step_bytes / size_of(dtype);
  const int run = lane_columns(graph, product, columns, t.columns / t.column_groups, t.split);
  const std::vector sizes{text.size(planar.result[1]), text.size(planar.result[2])};
  std::vector arguments{
      map_boxes(text, copyable_view(text.emitter(), planar.image).value(), graph[planar.image].type,
                {layout.height, layout.width, step},
                {planar.down.stride / layout.line_step, planar.along.stride, 1}),
      map_interleaved(text, planar.filter, step, box, 4 * run),
      print_epilogue_and_norm(text, product, {product.outputs, 1, 1, planar.pixels(), columns},
                              t.split, slices * t.split, run),
      std::string("trigger")};
  if (product.partner) {
    const Value other = as_planar(text.emitter(), *product.partner).value().filter;
    arguments.push_back("&" + map_interleaved(text, other, step, box, 4 * run));
  }
  return {tiles * slices * t.split, footprint,
          fmt::format("tma::Block<Config, Epilogue, Norm>(tile, {{{}}}).run({})",
                      fmt::join(sizes, ", "), fmt::join(arguments, ", "))};
}

int part_columns(const Json& tiling) {
  const auto t = tiling.get<TmaTiling>();
  return t.split > 1 ? t.columns : t.columns / t.column_groups;
}

bool serves(const Product& product, const Json& tiling, Emitter& emitter, const Problem& problem) {
  const auto t = tiling.get<TmaTiling>();
  const Planar planar = as_planar(emitter, product.anchor).value();
  const TmaWork work = work_of(product, planar, emitter.graph(), t.step_bytes);
  return copyable_view(emitter, planar.image) && packs_in_tiles(emitter.graph(), product, 16) &&
         t.footprint(work, problem.target).admits_wgmma(t.columns / t.column_groups);
}

}  // namespace

const Form kTmaForm{"tma", offer, print, part_columns, serves};

}  // namespace cupola::cuda
