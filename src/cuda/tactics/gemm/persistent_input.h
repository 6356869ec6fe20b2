#pragma once

#include "cuda/jit/functor.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

struct PersistentTiling;

/// A left factor as TMA reads it for kernels/gemm/persistent_input.cuh.
struct PersistentInput {
  /// Rows that are evenly spaced: by `input` elements in the factor, and by `result` rows.
  struct Axis {
    Expr size = 1, input = 0, result = 0;
  };

  Planar planar;
  Emitter::Strided view;
  Axis lines, pixels;
  Ints margins = {};  ///< If it takes an im2col map.

  static std::optional<PersistentInput> of(Emitter& emitter, Value anchor);
  /// One for each part, if a pointwise layer's rows are concatenated from whole steps of the depth.
  /// They all have the whole filter.
  static std::vector<PersistentInput> of_parts(Emitter& emitter, Value anchor);

  /// Whether tiles may be patches instead, each of which serves several taps.
  [[nodiscard]] bool has_patches() const;
  /// Returns it as an argument.
  std::string print(Instantiation& text, const PersistentTiling& tiling, int step_bytes) const;
};

}  // namespace cupola::cuda
