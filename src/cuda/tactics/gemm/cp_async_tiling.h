#pragma once

#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// A config of kernels/gemm/cp_async.cuh, which says what the fields mean.
struct CpAsyncTiling {
  int rows, columns;
  bool warpgroups;
  int row_groups, column_groups, depth_groups;
  bool pipelined = false;
  int split = 1;
  int stages = 0;
  int ahead = 0;  ///< How many steps are being fetched at a time.
  int burst = 1;  ///< How many steps share a barrier. With cp.async, 1 if the ring wraps.
  /// Whether a kernel before this one lays the left factor out to be copied asynchronously.
  bool repack = false;

  [[nodiscard]] int threads() const;
  /// A thread's registers for its sums, and for a burst's copies if those pass through them.
  [[nodiscard]] int sum_registers() const { return rows * columns * depth_groups / threads(); }
  [[nodiscard]] int copy_registers() const {
    return burst * (rows + columns) * kStepBytes / 4 / threads();
  }
  [[nodiscard]] SharedLayout shared() const;
  [[nodiscard]] Footprint footprint(const Atom& atom, const Target& target) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CpAsyncTiling, rows, columns, warpgroups, row_groups,
                                   column_groups, depth_groups, pipelined, split, stages, ahead,
                                   burst, repack)

/// `batches` products of [rows, depth] by [columns, depth], with the depth in whole chunks.
struct CpAsyncWork {
  const Atom& atom;
  Expr batches, rows, columns, depth;
  Expr left_bytes;  ///< Of the tensor that the left factor is a view of.
  bool in_memory;   ///< Both factors.
  bool right_is_weight, repack, has_norm;
};

/// The tilings that fit the target, with their estimated times.
std::vector<Offer> offer_tilings(const CpAsyncWork& work, const Setting& setting);

}  // namespace cupola::cuda
