#pragma once

// One cost model for all the templates. A tiling says what it does, as Counts. The hardware table
// turns those into terms, and weights that benchmarks/cost_model.py fits to timings add them up.

#include "cuda/hardware.h"
#include "cuda/jit/functor.h"
#include "plan/tactic.h"

namespace cupola::cuda {

/// The time in microseconds at the target's peak rates: the larger of a region's arithmetic and of
/// moving its inputs and outputs once.
double roofline(const Problem& problem);

/// Roughly how many bytes stay in the L2 cache from one kernel to the next.
constexpr double kCachedBytes = 40e6;

struct Counts {
  /// Names a row of cost_weights.h. A kernel that has none gets the weights of all together.
  std::string_view kernel;
  /// Another row, for where a multiprocessor's products take so long that latencies hide in them.
  std::string_view long_kernel = {};
  Footprint footprint;
  int64_t tiles;
  int tiles_a_block = 1;  ///< That a block takes together.
  int at_once = 1;        ///< The tiles that a multiprocessor works on independently.
  int warps;              ///< That compute one tile.
  double longest = 1;     ///< How many average tiles the longest is worth.

  // For an average tile, with its padding.

  double flops = 0;
  int Rates::* rate = &Rates::f32;
  double shared_bytes = 0;  ///< That it reads as operands.
  double instructions = 0;  ///< Of scalar work, in each warp.
  bool overlaps = true;     ///< Whether other tiles keep the tensor cores busy meanwhile.
  double input_bytes = 0;   ///< That it fetches.
  double weight_bytes = 0;  ///< The same, of what need not wait for the previous kernel.
  double steps = 0;         ///< Of the main loop.
  double barriers = 0;      ///< Waits for other warps, or for products to end.
  double refills = 0;  ///< Waits for a ring that wraps, each as a share of a trip to the cache.
  double blocking_loads = 0;  ///< Trips to the cache that nothing in the tile hides.
  double results = 0;         ///< That it stores.
  double partial_sums = 0;    ///< That it passes through shared memory.

  double resident_bytes = 0;  ///< The weights that a persistent block fetches once.
  double copied_bytes = 0;    ///< What a second kernel lays out for it, or merges after it.
};

struct Estimate {
  std::string_view kernel;
  std::vector<float> terms;
  double microseconds;

  [[nodiscard]] Proposal propose(Json config) const {
    return {std::move(config), microseconds, {{"kernel", kernel}, {"terms", terms}}};
  }
};

class CostModel {
 public:
  /// For a kernel that has a `share` of the multiprocessors, and of the region's traffic.
  explicit CostModel(const Problem& problem, double share = 1);

  /// With that share.
  [[nodiscard]] const Target& target() const { return target_; }

  [[nodiscard]] Estimate estimate(const Counts& counts) const;

 private:
  Target target_;
  const Rates& rates_;
  double memory_bytes_, memory_microseconds_;
};

}  // namespace cupola::cuda
