#include "cuda/tactics/image/group_norm_tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/tactics/common/cost.h"

namespace cupola::cuda {
namespace {

/// The slabs of whole groups and runs that a block has threads for.
std::vector<int> slabs_of(const GroupedNorm& norm) {
  constexpr int kMostRuns = 128;
  std::vector<int> slabs;
  const int64_t unit = std::lcm<int64_t>(norm.group, norm.width);
  for (int64_t slab = unit; slab <= std::min(norm.channels, kMostRuns * norm.width); slab += unit) {
    if (norm.channels % slab == 0) slabs.push_back(static_cast<int>(slab));
  }
  return slabs;
}

/// Gives a cluster room for the largest sizes, unless those are far larger than the usual.
GroupNormTiling holding(GroupNormTiling t, const GroupedNorm& norm, const Problem& problem) {
  constexpr int64_t kMostSteps = 256;
  const Expr steps = t.steps(norm, problem.target);
  const int64_t usual = steps.evaluate(problem.usual), most = steps.range().max;
  t.held = most_that_fit(static_cast<int>(std::min(most <= 2 * usual ? most : usual, kMostSteps)),
                         problem.target.shared_bytes,
                         [&](int held) { return t.held = held, t.shared(norm); });
  return t;
}

}  // namespace

Expr GroupNormTiling::parts(const GroupedNorm& norm, const Target& target) const {
  if (cluster > 0) return cluster;
  const Expr room = Expr(int64_t{target.multiprocessors} * resident) / max(slabs(norm), 1);
  return max(min(room, ceil_div(norm.pixels, int64_t{in_flight} * rows(norm))), 1);
}

SharedLayout GroupNormTiling::shared(const GroupedNorm& norm) const {
  const SharedType real = SharedType::of(DType::f32);
  // The odd pitch keeps a group's pieces in different banks.
  const int pieces = (slab / std::gcd(norm.group, norm.width)) | 1, groups = slab / norm.group;
  return {{{"held", SharedType::of(norm.dtype), std::max(held * threads, 1) * norm.width},
           {"pieces", real, rows(norm), pieces, 2},
           {"counts", real, rows(norm)},
           {"parts", {"GroupMoments", kMomentsBytes}, groups, cluster > 1 ? cluster : 0},
           {"settled", real, groups, 2}}};
}

std::vector<GroupNormTiling> tilings_of(const GroupedNorm& norm, const Problem& problem) {
  std::vector<GroupNormTiling> all;
  for (int slab : slabs_of(norm)) {
    for (const GroupNormTiling& blocks : {GroupNormTiling{slab, 256, 3, 4}, {slab, 512, 1, 8}}) {
      all.push_back(blocks);
      all.emplace_back(blocks).merges_apart = true;
      for (int cluster = 1; cluster <= hardware_of(problem.target).has.largest_cluster;
           cluster *= 2) {
        all.push_back(holding({slab, blocks.threads, blocks.resident, 4, cluster}, norm, problem));
      }
    }
  }
  std::erase_if(all, [&](const GroupNormTiling& t) {
    return t.shared(norm).bytes() > problem.target.shared_bytes;
  });
  return all;
}

double estimate(const GroupedNorm& norm, const GroupNormTiling& t, const Problem& problem,
                bool are_taken) {
  constexpr double kSectorBytes = 32, kLineBytes = 128, kMergedAMicrosecond = 1500;
  const Target& target = problem.target;
  const auto usual = [&](Expr size) { return static_cast<double>(size.evaluate(problem.usual)); };
  const double parts = usual(t.parts(norm, target)), steps = usual(t.steps(norm, target));
  // Large clusters leave some multiprocessors idle, as they cannot span the GPU's groups of those.
  const double places = target.multiprocessors * (t.cluster > 2 ? 10. / 11 : 1);
  const double blocks = usual(t.slabs(norm)) * parts / places;  // On each.
  const bool is_cached = 2 * usual(norm.bytes()) < kCachedBytes;

  // In copies of the image through memory.
  double cost = is_cached && t.cluster == 0 ? 0.7 : 1;
  if (t.slab < norm.channels) {
    const auto bytes = static_cast<double>(t.slab * size_of(norm.dtype));
    cost *= std::ceil(bytes / kSectorBytes) * kSectorBytes / bytes;
    cost *= 1 + 0.07 * std::max(kLineBytes / bytes - 1, 0.);
  }
  const double read_again = are_taken || steps == 0 ? 0 : std::max(1 - t.held / steps, 0.);
  cost *= 1 + (is_cached ? 0.3 : 0.5) * read_again;
  if (blocks > 0) cost *= std::pow(std::ceil(blocks) / blocks, 0.8);
  // Only other blocks overlap a block's loads with its stores.
  const int at_once = std::min(t.resident, blocks_fitting(t.shared(norm).bytes(), target));
  if (t.cluster > 0) cost *= 1 + 0.25 / std::clamp<double>(blocks, 1, at_once);

  const int kernels = 1 + (t.cluster == 0 && !are_taken ? 1 : 0) + (t.merges_apart ? 1 : 0);
  const double merged = t.cluster > 0 || t.merges_apart ? 0 : parts * t.slab / norm.group;
  const double copy = 2 * usual(norm.bytes()) / hardware_of(target).rates.bytes_a_microsecond /
                      target.multiprocessors;
  return 0.75 * kLaunchMicroseconds * kernels + 0.15 * t.cluster + merged / kMergedAMicrosecond +
         0.01 * steps + cost * copy;
}

}  // namespace cupola::cuda
