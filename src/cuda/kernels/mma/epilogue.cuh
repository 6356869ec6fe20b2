#pragma once

// An epilogue is the scalar work that follows a product, which jit/epilogue.h prints as a functor
// on runs of kWidth columns. A copy of it holds one run's operands between these calls:
//
//   prefetch(batch, row, run)   reads weights, and may precede the wait for the previous kernel
//   load(batch, row, run)       does the rest of what needs no sums
//   start(lane)                 is what a sum begins as: 0, or an activation's bias
//   finish(batch, row, run, sums, given, kept, is_inside)
//
// finish() computes the results and stores them, if `is_inside`. `given` are values that the kernel
// has at hand, such as a row's moments. Some epilogues leave their first result in `kept` instead.
// Each of the three is an array of whatever type holds its values: sums are f32 or i32. With
// kKeepsUnquantized, `kept` are floats that have yet to be quantised. With kIsLight, one prefetch()
// serves all rows, and load() holds no more than bytes.
//
// Sums reach it in one of two ways: mma/direct_store.cuh, or mma/staged_store.cuh.

#include "core/types.cuh"

/// How many layers' sums a result takes. With a partner, as a gate has, `sums` is a run of each
/// layer's. A warp's columns are then half the first layer's and half the partner's.
template <class Epilogue>
constexpr int kLayersOf = requires { Epilogue::kHasPartner; } ? 2 : 1;

/// For an activation, which is an epilogue that is the same for all rows and keeps its result.
template <class Activation, class Sum>
CUPOLA_DEVICE void activate(const Activation& activation, Sum* sums) {
  activation.finish(0, 0, 0, sums, nullptr, sums);
}

struct NoActivation {
  CUPOLA_DEVICE void prefetch(int, int, int) {}
  CUPOLA_DEVICE f32 start(int) const { return 0; }
  CUPOLA_DEVICE void finish(int, int, int, const f32*, const f32*, f32*) const {}
};

/// A run of the result, or a place outside it.
template <class Index>
struct Spot {
  Index batch, row, run;
  bool is_inside;
};

/// An epilogue at work on one run. Outside the result it loads the first run's operands, so that
/// loads need no branch, and stores nothing.
template <class Index, class Epilogue>
class EpilogueRun {
 public:
  CUPOLA_DEVICE void load(const Epilogue& epilogue, const Spot<Index>& spot) {
    spot_ = spot;
    epilogue_ = epilogue;
    const Index batch = spot.is_inside ? spot.batch : 0;
    const Index row = spot.is_inside ? spot.row : 0, run = spot.is_inside ? spot.run : 0;
    epilogue_.prefetch(batch, row, run);
    epilogue_.load(batch, row, run);
  }

  CUPOLA_DEVICE void finish(const auto* sums) const {
    if (spot_.is_inside) epilogue_.finish(spot_.batch, spot_.row, spot_.run, sums);
  }

 private:
  Epilogue epilogue_;
  Spot<Index> spot_;
};
