#pragma once

#include "cuda/tactics/image/grouped_norm.h"

namespace cupola::cuda {

/// Of kernels/image/moments.cuh's GroupMoments.
constexpr int kMomentsBytes = 16;

/// A config of kernels/image/group_norm.cuh, which says what the fields mean.
struct GroupNormTiling {
  int slab = 0, threads = 0;
  int resident = 1;  ///< Blocks on a multiprocessor.
  int in_flight = 0;
  int cluster = 0;  ///< Or 0 if the moments pass through memory.
  int held = 0;
  bool merges_apart = false;  ///< Whether a kernel in between merges them, and not every block.

  [[nodiscard]] int rows(const GroupedNorm& norm) const { return threads / (slab / norm.width); }
  [[nodiscard]] Expr slabs(const GroupedNorm& norm) const {
    return norm.images * (norm.channels / slab);
  }
  /// How many blocks share a slab. Outside a cluster, all the blocks make one wave.
  [[nodiscard]] Expr parts(const GroupedNorm& norm, const Target& target) const;
  [[nodiscard]] Expr steps(const GroupedNorm& norm, const Target& target) const {
    return ceil_div(norm.pixels, parts(norm, target) * rows(norm));
  }
  [[nodiscard]] SharedLayout shared(const GroupedNorm& norm) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupNormTiling, slab, threads, resident, in_flight, cluster,
                                   held, merges_apart)

std::vector<GroupNormTiling> tilings_of(const GroupedNorm& norm, const Problem& problem);

/// In microseconds. If the moments `are_taken` already, the kernel that would take them is left
/// out.
double estimate(const GroupedNorm& norm, const GroupNormTiling& t, const Problem& problem,
                bool are_taken = false);

}  // namespace cupola::cuda
