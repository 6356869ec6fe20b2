#pragma once

#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

struct DepthwiseWork {
  Planar planar;
  /// Of what is fetched, of what the filter reads, and of its result after the activation. They
  /// differ only in a block of integers.
  DType input, dtype, filtered;
  int input_chunks = 0;  ///< The expansion's depth; 0 if there is none.
  bool input_in_memory = true;
  int projected = 0;                 ///< The projection's columns; 0 if there is none.
  int inner_ops = 0, outer_ops = 0;  ///< In the two activations.

  /// At how many offsets a line of a filter of bytes is held. See kernels/depthwise/line.cuh.
  [[nodiscard]] int phases() const { return 1 + planar.along.stride % 2; }
  /// The words that a line of the filter takes for a channel.
  [[nodiscard]] int line_taps() const;
};

/// A config of kernels/depthwise/depthwise.cuh, which says what the fields mean.
struct DepthwiseTiling {
  int lane_pixels, width;
  int strips = 1, lines = 1, groups = 1, rounds = 1;
  int batch = 1, row_groups = 1, column_groups = 1, resident = 1;

  [[nodiscard]] int height() const { return strips * lines; }
  [[nodiscard]] int slice_channels() const { return 16 * groups * rounds; }
  [[nodiscard]] int slices(const DepthwiseWork& work) const;
  /// The elements of a pixel in the patch and among the filtered, and the rows that a warp
  /// projects.
  [[nodiscard]] int patch_depth(const DepthwiseWork& work) const;
  [[nodiscard]] int filtered_depth(const DepthwiseWork& work) const;
  [[nodiscard]] int warp_rows() const {
    return 16 * static_cast<int>(tiles_over(height() * width, 16 * row_groups));
  }
  [[nodiscard]] SharedLayout shared(const DepthwiseWork& work) const;
  [[nodiscard]] Footprint footprint(const DepthwiseWork& work) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DepthwiseTiling, lane_pixels, width, strips, lines, groups,
                                   rounds, batch, row_groups, column_groups, resident)

/// The most promising tilings that fit the target, with their estimated times.
std::vector<Proposal> propose_tilings(const DepthwiseWork& work, const Problem& problem);

}  // namespace cupola::cuda
