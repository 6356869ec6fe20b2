#include "cuda/tactics/experts/tiling.h"

#include <algorithm>
#include <cmath>

#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {
namespace {

using enum RoutedTiling::Form;

/// The narrow ones spread a few experts' weights over all the multiprocessors.
constexpr auto kTilings = std::to_array<RoutedTiling>({{16, 32, 256, 1, 2, 4},
                                                       {16, 64, 256, 1, 4, 4},
                                                       {16, 32, 512, 1, 2, 4},
                                                       {16, 16, 512, 1, 1, 3},
                                                       {32, 64, 256, 1, 4, 4},
                                                       {32, 128, 128, 1, 4, 4},
                                                       {64, 128, 128, 2, 2, 4},
                                                       {128, 128, 128, 2, 2, 3},
                                                       {128, 128, 128, 2, 4, 3},
                                                       {64, 128, 128, 4, 1, 3, wgmma},
                                                       {64, 256, 128, 4, 1, 5, wgmma},
                                                       {128, 128, 128, 8, 1, 6, wgmma},
                                                       {128, 256, 128, 8, 1, 4, wgmma},
                                                       {128, 128, 128, 8, 1, 3, wgmma},
                                                       {64, 128, 128, 8, 1, 9, ping_pong},
                                                       {64, 256, 128, 8, 1, 5, ping_pong},
                                                       {128, 128, 128, 8, 1, 7, ping_pong},
                                                       {192, 128, 128, 12, 1, 5, persistent},
                                                       {128, 256, 128, 8, 1, 4, persistent}});

bool can_take(const RoutedTiling& t, const RoutedWork& work, const Target& target) {
  if (t.form == mma) return true;
  if (!hardware_of(target).has.wgmma || !is_half(work.atom->left)) return false;
  return t.is_persistent() ? work.suits_tma : !work.suits_tma && !work.is_transposed;
}

}  // namespace

SharedLayout RoutedTiling::shared(const RoutedWork& work) const {
  const auto tile = [&](int down, int across) {
    return form == mma ? SharedType::tile(work.atom->left, down, across)
                       : SharedType::stage(down * across / step(work));
  };
  const SharedType right =
      work.is_transposed ? tile(step(work), columns) : tile(columns, step(work));
  return {{{"left", tile(rows, step(work)), stages},
           {"right", right, stages},
           is_persistent() ? SharedArray{"ring", SharedType::ring(stages)}
                           : SharedArray{"listed", SharedType::of(DType::i64), rows}}};
}

double RoutedTiling::microseconds(const RoutedWork& work, const Problem& problem) const {
  const double cache_speedup = is_persistent() ? 3 : 2;
  const double share_of_peak = is_persistent() ? 0.85 : form == wgmma ? 0.7 : 0.5;
  const Rates& rates = hardware_of(problem.target).rates;
  const double usual = std::max<double>(static_cast<double>(work.rows.evaluate(problem.usual)), 1);
  const auto experts = static_cast<double>(work.experts), depth = static_cast<double>(work.depth);
  const double chosen = experts * (1 - std::pow(1 - 1 / experts, usual)), each = usual / chosen;
  const double most = std::min(each + std::sqrt(each), usual);
  const double tiles = chosen * std::max(1., most / rows + 0.5) *
                       static_cast<double>(tiles_over(work.width, columns));
  const double line = depth * static_cast<double>(size_of(work.atom->left));
  const double bandwidth = rates.bytes_a_microsecond;
  // In the time of one multiprocessor.
  const double memory = chosen * static_cast<double>(work.width) * line / bandwidth;
  const double cache =
      tiles * (columns + std::min<double>(most, rows)) * line / (cache_speedup * bandwidth);
  const double arithmetic = tiles * 2 * rows * columns * depth /
                            (share_of_peak * (rates.*work.atom->rate) * rates.megahertz);
  // A multiprocessor that has the memory to itself gets up to twice its share.
  const double all = problem.target.multiprocessors;
  const double busy = std::clamp(tiles * std::min(1., threads() / 64.), all / 2, all);
  return kLaunchMicroseconds / 2 + std::max({memory, cache, arithmetic}) / busy;
}

std::vector<RoutedTiling> routed_tilings(const RoutedWork& work, const Target& target) {
  std::vector<RoutedTiling> found;
  for (RoutedTiling t : kTilings) {
    if (!can_take(t, work, target)) continue;
    t.stages = most_that_fit(t.stages, target.shared_bytes,
                             [&](int stages) { return t.stages = stages, t.shared(work); });
    if (t.stages > 1) found.push_back(t);
  }
  return found;
}

}  // namespace cupola::cuda
