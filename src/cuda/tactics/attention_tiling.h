#pragma once

// How an attention is divided among blocks and warps, and which divisions are worth timing.

#include "plan/tactic.h"

namespace cupola::cuda {

/// What varies among the kernels for one attention. kernels/attention*.cuh give the meanings.
struct AttentionTiling {
  bool tensor_cores;
  int queries, keys, columns;  ///< A block's.
  int query_warps, key_warps = 1;
  int depth_step = 0;       ///< Without tensor cores only.
  int resident_blocks = 1;  ///< How many must fit in a multiprocessor's registers together.

  [[nodiscard]] int threads() const { return 32 * query_warps * key_warps; }
  /// The kernel asserts that this is the size of its layout.
  [[nodiscard]] int shared_bytes(DType dtype, int64_t depth) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AttentionTiling, tensor_cores, queries, keys, columns,
                                   query_warps, key_warps, depth_step, resident_blocks)

/// Rows that tensor cores read are aligned to this, and a multiple of it long.
constexpr int kChunkBytes = 16;

/// Tilings for a region whose anchor is an attention. The first has no need of tensor cores.
std::vector<Proposal> propose_attention(const Problem& problem);

}  // namespace cupola::cuda
