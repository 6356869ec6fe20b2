#pragma once

#include "cuda/jit/roles.h"
#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

struct TmaWork {
  Planar planar;
  const Atom& atom;
  int step_bytes, steps;  ///< Over the input channels.
  bool has_norm;
};

/// A config of kernels/gemm/tma.cuh, which says what the fields mean.
struct TmaTiling {
  int height, width, row_groups;
  int columns = 0, column_groups = 1, split = 1, stages = 0, step_bytes = 0;

  [[nodiscard]] Roles roles(const TmaWork& work) const {
    return {.warpgroups = row_groups * column_groups + (work.has_norm ? 1 : 0),
            .producer_warps = 2};
  }
  [[nodiscard]] SharedLayout shared(const TmaWork& work) const;
  [[nodiscard]] Footprint footprint(const TmaWork& work, const Target& target) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TmaTiling, height, width, row_groups, columns, column_groups,
                                   split, stages, step_bytes)

/// The box of one plane, as tma::Layout describes it.
struct PatchLayout {
  PatchLayout(const TmaWork& work, const TmaTiling& tiling);

  int planes, line_step, height, width;
};

/// The tilings that fit the target, with their estimated times.
std::vector<Offer> offer_tilings(const TmaWork& work, const Setting& setting);

}  // namespace cupola::cuda
