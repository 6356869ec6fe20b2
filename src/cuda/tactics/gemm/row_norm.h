#pragma once

// Recognises a layer norm or an RMS norm before a matmul.

#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// A norm as it decomposes, or as models spell it out.
struct RowNorm : FoldedNorm {
  /// What is done to each column afterwards, the last first.
  std::vector<std::pair<Op, Value>> affine;
};

/// The norm whose result `matmul` multiplies, with no layers yet. It has the region's only
/// reductions.
std::optional<RowNorm> find_row_norm(const Emitter& emitter, Value matmul);

/// What makes a row's scale of its moments.
Subgraph scale_of(const Graph& graph, const FoldedNorm& norm);

/// Whether `value` repeats a weight of so many elements along all axes but its last.
bool is_vector(const Emitter& emitter, Value value, Expr length);

}  // namespace cupola::cuda
