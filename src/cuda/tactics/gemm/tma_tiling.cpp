#include "cuda/tactics/gemm/tma_tiling.h"

#include <algorithm>

namespace cupola::cuda {
namespace {

constexpr int kMostStages = 24;

int taps_of(const TmaWork& work) { return work.planar.down.taps * work.planar.along.taps; }

/// A promoted sum takes two registers.
int held_columns(const TmaWork& work, int columns) {
  return work.atom.promotes ? 2 * columns : columns;
}

/// The tiles of pixels for one warpgroup and for two.
std::vector<TmaTiling> pixel_tiles(const Planar& planar, const Bindings& usual) {
  const Expr height = planar.result[1], width = planar.result[2];
  std::vector<TmaTiling> all;
  for (int rows : {32, 64, 128}) {
    const int warpgroups = rows > 64 ? 2 : 1;
    const TmaTiling t = height == 1
                            ? TmaTiling{1, balanced(width, rows), warpgroups}
                            : TmaTiling{balanced(height, rows / 8), balanced(width, 8), warpgroups};
    const int64_t needed = height == 1 ? width.evaluate(usual) : 8 * height.evaluate(usual);
    if (rows == 32 || needed > rows / 2) all.push_back(t);
  }
  return all;
}

bool fits_tma(const TmaWork& work, const TmaTiling& t) {
  const PatchLayout layout(work, t);
  const int along = work.planar.along.stride, down = work.planar.down.stride / layout.line_step;
  return std::max(along, down) <= kLongestBoxStep &&
         std::max(layout.width * along, layout.height * down) <= kLongestBox;
}

Counts counts_of(const TmaWork& work, const TmaTiling& t, const Footprint& footprint,
                 int64_t blocks) {
  const PatchLayout layout(work, t);
  const auto steps = static_cast<double>(tiles_over(work.steps, t.split));
  const int groups = t.row_groups * t.column_groups;
  const double wgmmas = steps * taps_of(work) * work.step_bytes / 32 * groups;
  const double own_columns = 1. * t.columns / t.column_groups,
               area = t.height * t.width * t.columns;
  return {.kernel = "gemm/tma",
          .long_kernel = "gemm/tma long",
          .footprint = footprint,
          .tiles = blocks,
          .at_once = footprint.resident,
          .warps = 4 * groups,
          .flops = wgmmas * 2 * 64 * own_columns * work.atom.depth,
          .rate = work.atom.rate,
          .shared_bytes = wgmmas * 32 * (64 + own_columns),
          .instructions = work.has_norm        ? steps * t.height * t.width * 1.5
                          : work.atom.promotes ? steps * taps_of(work) * own_columns / 2
                                               : 0,
          .input_bytes = steps * layout.planes * layout.height * layout.width * work.step_bytes,
          .weight_bytes = steps * taps_of(work) * t.columns * work.step_bytes,
          .steps = steps,
          .barriers = work.has_norm ? 1. : 0.,
          .refills = (steps - t.stages) / t.stages,
          .results = area / t.split,
          .partial_sums = t.split > 1 ? area : 0};
}

}  // namespace

PatchLayout::PatchLayout(const TmaWork& work, const TmaTiling& tiling) {
  const Window &down = work.planar.down, &along = work.planar.along;
  planes = std::min(along.span(), along.stride);
  line_step = down.taps == 1 ? 1 : down.stride;
  height = (tiling.height - 1) * line_step + down.span();
  width = tiling.width + (along.span() - 1) / along.stride;
}

SharedLayout TmaTiling::shared(const TmaWork& work) const {
  const PatchLayout layout(work, *this);
  const SharedType byte = SharedType::of(DType::u8);
  const int plane = (layout.height * layout.width * work.step_bytes + 1023) / 1024 * 1024;
  const SharedArray patch{"patch", byte, stages, layout.planes, plane};
  SharedLayout shared{
      SharedArrays{patch, {"filter", byte, stages, taps_of(work), columns * work.step_bytes}} +
      inbox(height * width, columns, split) +
      SharedArrays{moments(height * width), {"ring", SharedType::ring(stages)}}};
  // The sums' spare rows read on past the patch. Their results are dropped.
  const int overread =
      8 * row_groups * (height == 1 ? 8 : layout.line_step * layout.width) * work.step_bytes;
  shared.arrays.emplace_back("spare", byte, std::max(patch.bytes() + overread - shared.bytes(), 0));
  return shared;
}

Footprint TmaTiling::footprint(const TmaWork& work, const Target& target) const {
  const int bytes = shared(work).bytes();
  const bool two_fit = blocks_fitting(bytes, target) >= 2 &&
                       held_columns(work, columns) * row_groups <= (work.has_norm ? 48 : 128);
  return {roles(work).threads(), bytes, split, two_fit ? 2 : 1};
}

std::vector<Offer> offer_tilings(const TmaWork& work, const Setting& setting) {
  const Target& target = setting.target();
  const int64_t columns = work.planar.result[3].value();
  std::vector<Offer> offers;
  const auto offer_stages = [&](TmaTiling t) {
    const int64_t steps = tiles_over(work.steps, t.split);
    const int64_t blocks = work.planar.tiles(t.height, t.width).evaluate(setting.usual) *
                           tiles_over(columns, t.columns) * t.split;
    const bool is_wasteful =
        (t.split - 1) * steps >= work.steps || blocks > int64_t{2} * target.multiprocessors;
    if (t.split > 1 && (is_wasteful || work.has_norm)) return;
    int previous = 0;
    for (int room : {half_of_shared(target), target.shared_bytes}) {
      t.stages = static_cast<int>(std::min<int64_t>(steps, kMostStages));
      t.stages = most_that_fit(t.stages, room,
                               [&](int stages) { return t.stages = stages, t.shared(work); });
      if (t.stages < std::min<int64_t>(steps, 2) || std::exchange(previous, t.stages) == t.stages) {
        continue;
      }
      const Footprint footprint = t.footprint(work, target);
      if (!footprint.admits_wgmma(held_columns(work, t.columns / t.column_groups))) continue;
      offers.push_back(
          {t, setting.cost.estimate(counts_of(work, t, footprint, blocks)), footprint, t.columns});
    }
  };

  for (TmaTiling t : pixel_tiles(work.planar, setting.usual)) {
    if (!fits_tma(work, t)) continue;
    t.step_bytes = work.step_bytes;
    for (int tile : {16, 32, 48, 64, 80, 96, 128, 160, 192, 256}) {
      const int gap = tile > 192 ? 64 : tile > 128 ? 32 : 16;
      if (tile > 16 && balanced(columns, tile) <= tile - gap) continue;
      t.columns = tile;
      t.column_groups = t.row_groups == 1 && tile >= 96 ? 2 : 1;
      for (int split : {1, 2, 3, 4, 6, 8}) {
        t.split = split;
        offer_stages(t);
      }
    }
  }
  return offers;
}

}  // namespace cupola::cuda
