#pragma once

#include "plan/tactic.h"

namespace cupola::cuda {

/// A matmul or a convolution as `batches` products of [rows, depth] by [columns, depth].
/// A convolution's groups are its batches.
struct ProductSizes {
  Expr batches, rows, columns, depth;
};

/// A config of kernels/product.cuh, which says what the fields mean.
struct ProductTiling {
  int rows, columns;
  bool warpgroups;
  int row_crews, column_crews, depth_crews;
  int split = 1;
  int stages = 0;
  int ahead = 0;  ///< How many steps are being fetched at a time.
  int burst = 1;  ///< How many steps share a barrier. More than one only if the ring never wraps.
  /// Whether a kernel before this one lays the left factor out to be copied asynchronously.
  bool repack = false;

  [[nodiscard]] int threads() const;
  [[nodiscard]] int shared_bytes() const;
  /// How many blocks the compiler should leave registers for on a multiprocessor.
  [[nodiscard]] int resident_blocks(const Target& target) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProductTiling, rows, columns, warpgroups, row_crews,
                                   column_crews, depth_crews, split, stages, ahead, burst, repack)

/// What the cost model needs to know of a product.
struct ProductWork {
  DType dtype;
  ProductSizes sizes;
  bool left_in_memory, right_in_memory, right_is_weight;
  bool repack;
};

/// The tilings that fit the target, with their estimated times.
std::vector<Proposal> propose_tilings(const ProductWork& work, const Problem& problem);

}  // namespace cupola::cuda
