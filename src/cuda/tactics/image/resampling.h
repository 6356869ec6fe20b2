#pragma once

#include "cuda/tactics/image/image_work.h"

namespace cupola::cuda {

/// A region whose anchor is a `resample`.
struct Resampling {
  static constexpr double kLookUp = 12;  ///< The instructions that find one tap in a table.

  static std::optional<Resampling> of(const Problem& problem, const Emitter& emitter);

  /// The Sizes and the Axes of kernels/image/resample.cuh, with runs of `width` along x.
  std::string print_sizes(Instantiation& text) const;
  std::string print_axes(Instantiation& text, int width) const;

  ImageWork work;
  const Node& node;
  Shape taps = {1, 1, 1};  ///< Along z, y and x.
  /// Whether each axis's taps depend only on the result's place along that axis.
  bool is_separable = true;
};

}  // namespace cupola::cuda
