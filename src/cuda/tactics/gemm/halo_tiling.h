#pragma once

#include "cuda/jit/roles.h"
#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// As in kernels/gemm/halo_tiles.cuh.
struct HaloAxis {
  int taps = 1, dilation = 1, padding = 0, phases = 1;

  [[nodiscard]] int reach(int outputs) const { return outputs + (taps - 1) * dilation; }
};
std::string format_as(const HaloAxis& axis);

/// What kernels/gemm/halo.cuh has to do.
struct HaloWork {
  const Atom* atom;
  bool is_volume;
  std::array<HaloAxis, 3> axes;
  Shape sizes;      ///< Of one phase of the result: [images, depth, height, width].
  Ints part_bytes;  ///< Of a pixel, in each part of the input.
  int64_t columns;
  Expr copied_bytes = 0;  ///< Of the parts that TMA cannot read as they lie.
  int kept_run = 0;       ///< The width of a staged epilogue, if it has one.
  int epilogue_ops = 0;
  bool has_residual = false;
  int group = 0;  ///< The columns that it takes the moments of together, if any.

  [[nodiscard]] const HaloAxis& first_axis() const { return axes[is_volume ? 0 : 1]; }
  [[nodiscard]] int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  [[nodiscard]] int phases() const { return axes[0].phases * axes[1].phases * axes[2].phases; }
};

/// A config of kernels/gemm/halo.cuh, which says what the fields mean.
struct HaloTiling {
  int warpgroups = 2, layers = 1, columns = 0, step_bytes = 0;
  bool ping_pong = false, resident = false, holds_rows = false;
  int cluster = 1;
  int burst = 0, patch_stages = 0, filter_stages = 0;

  [[nodiscard]] int stacks() const { return ping_pong ? 1 : warpgroups; }
  [[nodiscard]] Roles roles() const {
    return {.warpgroups = warpgroups, .ping_pong = ping_pong, .producer_needs = 40};
  }
  /// Whether the columns are whole panels of a staged epilogue.
  [[nodiscard]] bool keeps_result(const HaloWork& work) const {
    return work.kept_run > 0 && columns % (4 * work.kept_run) == 0;
  }
  /// The adjacent columns that a lane holds, and those of them that are sure to share a group.
  [[nodiscard]] int run(const HaloWork& work) const;
  [[nodiscard]] int piece(const HaloWork& work) const;
  [[nodiscard]] int steps(const HaloWork& work) const;
  /// A tile, and the same with its halo, as [depth, height, width].
  [[nodiscard]] Ints tile(const HaloWork& work) const;
  [[nodiscard]] Ints patch(const HaloWork& work) const;
  [[nodiscard]] SharedLayout shared(const HaloWork& work) const;
  [[nodiscard]] Footprint footprint(const HaloWork& work) const;
  [[nodiscard]] PersistentGrid grid(const HaloWork& work) const;
  /// With moments: the blocks, which do not follow the GPU that loads the kernel, and the parts
  /// that each group's moments are in.
  [[nodiscard]] Expr blocks(const HaloWork& work, const Target& target) const;
  [[nodiscard]] Expr moment_parts(const HaloWork& work, const Target& target) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(HaloTiling, warpgroups, layers, columns, step_bytes, ping_pong,
                                   resident, holds_rows, cluster, burst, patch_stages,
                                   filter_stages)

/// The `most` promising tilings, with their estimated times.
std::vector<Offer> offer_tilings(const HaloWork& work, const Setting& setting, size_t most);

}  // namespace cupola::cuda
