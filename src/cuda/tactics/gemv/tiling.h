#pragma once

// How a product of few rows is divided among blocks and warps, and which ways are worth timing.

#include "cuda/tactics/gemv/layers.h"

namespace cupola::cuda::gemv {

/// kernels/gemv/ gives the meanings.
struct Tiling {
  int rows, tiles, warps, stages;
  int team = 0;     ///< The threads that compute a row of the input, or 0 if that is streamed.
  int cluster = 1;  ///< The blocks that share a head, if any member takes norms of those.

  [[nodiscard]] int threads() const { return 32 * warps; }
  [[nodiscard]] int lines() const { return 16 * tiles; }
  /// How many tiles of columns a member has.
  [[nodiscard]] int64_t tiles_of(const Member& member) const;
  [[nodiscard]] SharedLayout shared(const Format& format, int64_t depth, DType element) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tiling, rows, tiles, warps, stages, team, cluster)

/// For an input that is yet to be computed, the blocks may do that, or a kernel before them.
std::vector<Proposal> propose_tilings(const Problem& problem, const Layers& layers,
                                      bool has_prologue);

}  // namespace cupola::cuda::gemv
