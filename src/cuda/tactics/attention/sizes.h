#pragma once

// What a tiling of an attention needs of a multiprocessor, and what it costs.

#include "cuda/tactics/attention/tiling.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

inline int whole_units(int64_t size, int unit) {
  return static_cast<int>(tiles_over(size, unit) * unit);
}

/// An attention at its usual sizes, and what all of its tilings have in common.
struct AttentionSizes {
  static constexpr int kWarpgroupQueries = 64, kMostResident = 4;
  /// Up to this many keys, one more trip to memory costs more than skipping or splitting saves.
  static constexpr int kFewKeys = 256;

  AttentionSizes(const Problem& problem, const Node& node, const MaskLayouts& layouts);

  /// The same for quantised operands that are read as bytes, or that are widened first.
  [[nodiscard]] AttentionSizes quantized(const QuantizedHeads& heads, bool in_bytes) const;

  [[nodiscard]] int64_t tiles(const AttentionTiling& t) const;
  /// Whether a block fits. If so, this settles how many share a multiprocessor.
  bool fit(AttentionTiling& t, const Target& target) const;
  /// Whether few queries meet many keys, which are read as they lie. That is then all the work.
  [[nodiscard]] bool streams_keys() const;
  /// How many tiles of keys a block that fits should fetch ahead.
  [[nodiscard]] int ahead(const AttentionTiling& t, const Target& target) const;
  /// With wgmma a tile is one warpgroup's, and otherwise a block's.
  [[nodiscard]] Counts counts(const AttentionTiling& t) const;

  DType dtype;
  MaskLayouts masks;
  int64_t sequences, queries, keys, width;
  /// What few queries may meet in a call. A cache that grows is tuned while it is still short.
  int64_t most_keys;
  int depth, packed = 1;
  bool is_causal, skips, ranged;
  bool rounds_weights;
  /// Roughly what is copied for the tensor cores, if heads are not whole chunks, and for any form
  /// that does not read quantised heads as they lie.
  double padded_bytes = 0, widened_bytes = 0;
  int64_t head_elements;  ///< Of the queries, the keys and the values together, roughly.
};

}  // namespace cupola::cuda
