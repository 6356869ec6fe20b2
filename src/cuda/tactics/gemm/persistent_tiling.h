#pragma once

#include "cuda/jit/roles.h"
#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// What kernels/gemm/persistent.cuh has to do for a layer, with each row.
struct PersistentLayer {
  int64_t columns = 0;
  int steps = 0, panel_columns = 0;
  int step_bytes = kStepBytes;
  int result_size = 0;   ///< Of an element, in bytes.
  int epilogue_ops = 0;  ///< Roughly how many instructions a result takes.
  int vector_bytes = 0;  ///< That it reads for each column.
  bool has_residual = false;
  int layers = 1;  ///< How many of the `columns`, and of a tile's, go into each of the result's.
  int first_steps = 0;  ///< Those of a product that keeps its sums apart, if there is one.

  [[nodiscard]] int sums() const { return first_steps > 0 ? 2 : 1; }
  [[nodiscard]] int64_t result_bytes() const {
    return columns / layers * result_size * (has_residual ? 2 : 1);
  }
  [[nodiscard]] SharedType stage(int rows) const {
    return SharedType::stage(rows * step_bytes / kStepBytes);
  }
  /// A warp's 16 rows.
  [[nodiscard]] SharedType panel() const {
    return SharedType::stage(16 * panel_columns * result_size / kStepBytes);
  }
};

struct PersistentWork {
  Expr lines, pixels;  ///< The rows, of which a tile takes some of one line.
  Expr input_bytes;
  PersistentLayer layer;
  const Atom* atom;
  std::optional<PersistentLayer> next = {};  ///< For kernels/gemm/persistent_relay.cuh.
  std::optional<Planar> patches = {};        ///< The convolution, if it may be tiled by patches.

  /// All that it reads and writes but weights.
  [[nodiscard]] Expr bytes() const {
    return input_bytes +
           lines * pixels * (layer.result_bytes() + (next ? next->result_bytes() : 0));
  }
};

/// A config of kernels/gemm/persistent.cuh, which says what the fields mean.
struct PersistentTiling {
  int warpgroups = 2, warpgroup_rows = 64, columns = 0;
  bool ping_pong = false, resident = false, patches = false;
  int cluster = 1, stages = 0, buffers = 0;
  bool narrow_panels = false;  ///< Of 16-bit results, where the wide ones would not divide a tile.

  [[nodiscard]] int rows() const {
    return ping_pong ? warpgroup_rows : warpgroups * warpgroup_rows;
  }
  [[nodiscard]] int width() const { return patches ? 8 : rows(); }
  [[nodiscard]] int height() const { return rows() / width(); }
  [[nodiscard]] Roles roles() const {
    return {.warpgroups = warpgroups, .ping_pong = ping_pong, .producer_needs = 24};
  }
  /// What a thread has left beside its sums, and beside the part of them that it has yet to
  /// promote.
  [[nodiscard]] int spare_registers(const PersistentLayer& layer) const {
    return roles().registers() - layer.sums() * warpgroup_rows * columns / 128;
  }
  [[nodiscard]] int part_registers(const Atom& atom) const {
    return atom.promotes ? wgmma_columns(atom) / 2 : 0;
  }
  [[nodiscard]] int wgmma_columns(const Atom& atom) const {
    return atom.promotes && columns > 192 ? columns / 2 : columns;
  }
  /// A warp's share of a tile of the result.
  [[nodiscard]] int panels(const PersistentLayer& layer) const {
    return warpgroup_rows / 64 * columns / layer.layers / layer.panel_columns;
  }
  /// For work with the sizes of what it was offered for, and perhaps another epilogue.
  [[nodiscard]] bool suits(const PersistentWork& work, const Target& target) const;
  [[nodiscard]] SharedLayout shared(const PersistentWork& work) const;
  [[nodiscard]] Footprint footprint(const PersistentWork& work) const;
  [[nodiscard]] PersistentGrid grid(const PersistentWork& work) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PersistentTiling, warpgroups, warpgroup_rows, columns, ping_pong,
                                   resident, patches, cluster, stages, buffers, narrow_panels)

/// The columns of a tile of the next layer, which has them all.
inline int whole_panels(const PersistentLayer& layer) {
  return static_cast<int>(tiles_over(layer.columns, layer.panel_columns)) * layer.panel_columns;
}

/// The few most promising tilings, with their estimated times. What is `given` has wide panels.
std::vector<Offer> offer_tilings(const PersistentWork& given, const Setting& setting);

}  // namespace cupola::cuda
