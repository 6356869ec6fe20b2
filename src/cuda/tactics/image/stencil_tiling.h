#pragma once

#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/image/image_work.h"

namespace cupola::cuda {

struct Stencil {
  std::string kind;  ///< "convolution", or how a pool combines.
  DType dtype;       ///< Of the input.
  std::optional<ImageWork> work = {};
  std::optional<PixelAccess> maxima = {};   ///< Writes the values that an `argmax` finds.
  std::array<Window, 3> windows = {};       ///< Along z, y and x.
  int group_inputs = 1, group_outputs = 1;  ///< Channels.

  [[nodiscard]] bool multiplies() const { return kind == "convolution"; }
  /// A longer window goes in a loop, whose steps keep runs and weights aligned.
  [[nodiscard]] int taps_at_once() const { return windows[2].taps <= 32 ? windows[2].taps : 16; }
};

/// A config of kernels/image/stencil.cuh, which says what the fields mean.
struct StencilTiling {
  ThreadTile tile;
  int inputs = 1;
  bool unrolls = false;
  int resident = 1;

  [[nodiscard]] int groups(const Stencil& stencil) const {
    return std::max(1, tile.channels / stencil.group_outputs);
  }
  [[nodiscard]] ThreadTile::Runs loads(const Stencil& stencil) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StencilTiling, tile, inputs, unrolls, resident)

/// The most promising tilings, with their estimated times.
std::vector<Proposal> propose_tilings(const Stencil& stencil, const Problem& problem);

}  // namespace cupola::cuda
