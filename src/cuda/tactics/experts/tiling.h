#pragma once

// The tilings of a routed product, and what each would cost.

#include "cuda/jit/roles.h"

namespace cupola::cuda {

struct RoutedWork {
  const Atom* atom;
  Expr rows;
  int64_t experts, width, depth;
  bool is_transposed = false;  ///< Whether the weights lie as [experts, depth, columns].
  bool suits_tma = false;      ///< Whether it can read them there.
};

/// A config of kernels/experts/product.cuh, or from `persistent` on of persistent.cuh.
struct RoutedTiling {
  enum class Form : uint8_t { mma, wgmma, persistent, ping_pong };

  int rows, columns;
  int step_bytes;  ///< Of the depth.
  int warps_down, warps_across;
  int stages;
  Form form = Form::mma;

  [[nodiscard]] bool is_persistent() const { return form >= Form::persistent; }
  /// Of a persistent one.
  [[nodiscard]] Roles roles() const {
    return {
        .warpgroups = warps_down / 4, .ping_pong = form == Form::ping_pong, .producer_needs = 56};
  }
  [[nodiscard]] int threads() const {
    return is_persistent() ? roles().threads() : 32 * warps_down * warps_across;
  }
  [[nodiscard]] int step(const RoutedWork& work) const {
    return step_bytes / static_cast<int>(size_of(work.atom->left));
  }
  [[nodiscard]] SharedLayout shared(const RoutedWork& work) const;
  /// At the usual sizes, for rows that pick their experts at random.
  [[nodiscard]] double microseconds(const RoutedWork& work, const Problem& problem) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RoutedTiling, rows, columns, step_bytes, warps_down,
                                   warps_across, stages, form)

/// Those that can do the work, each with as many stages as there is room for. The first suits the
/// fewest rows, and the last the most.
std::vector<RoutedTiling> routed_tilings(const RoutedWork& work, const Target& target);

}  // namespace cupola::cuda
