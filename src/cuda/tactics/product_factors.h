#pragma once

// A matmul or a convolution restated as the factors and the epilogue of kernels/product.cuh.

#include "cuda/tactics/product_tiling.h"
#include "fuse/program.h"
#include "plan/emitter.h"

namespace cupola::cuda {

/// A part of a region, lowered over the indices that the template gives a functor: `batch`, `row`,
/// and the `chunk` or `run` that `lane` goes along.
struct ProductPart {
  Subgraph subgraph;
  Program program;
};

struct ProductParts {
  ProductSizes sizes;  ///< With the depth padded to whole chunks.
  ProductPart left, right;
  bool right_is_weight;
  /// The whole region. Its one reduction stands for the sums.
  ProductPart epilogue;
};

/// Packs weights that cannot be copied as they lie, and with `repack` the other factors too.
ProductParts restate(const Region& region, Value anchor, bool repack, Emitter& emitter);

/// Whether a factor is no more than aligned chunks in memory.
bool is_in_memory(const ProductPart& factor);

}  // namespace cupola::cuda
