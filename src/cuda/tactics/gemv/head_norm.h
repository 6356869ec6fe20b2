#pragma once

// An RMS norm of each head of a product's results, as Qwen3 and Gemma3 take of their queries and
// keys. kernels/gemv/head_norm.cuh sums the squares.

#include "cuda/tactics/gemv/members.h"

namespace cupola::cuda::gemv {

struct Heads {
  Value elements;  ///< Some of a product's results, unchanged.
  int64_t width;
};

/// The heads whose squares `reduction` sums in float32, if that is what it does.
std::optional<Heads> squared_heads(const Graph& graph, Value reduction);

/// Whether each column of `member` reads the sum of the head that its own lines are part of, and
/// the columns of a head have each of its lines once. `summed` gives the heads' elements.
bool has_whole_heads(const Member& member, const Member& summed);

}  // namespace cupola::cuda::gemv
