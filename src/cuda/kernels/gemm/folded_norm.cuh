#pragma once

// A layer norm or an RMS norm inside the product that follows it. The product multiplies the rows
// as they are, by weights that hold the norm's gains, and each sum is then corrected by its row's
// mean and scale.
//
// Norm is printed, and has:
//
//   kDepth, kCentred   the length of a row, and whether its mean is taken out
//   scale              an epilogue that makes a row's scale of its moments
//   layers             a Correction for each layer, of which kHasUnits says whether it has units
//   parts              the moments' RowParts, unless the product takes them itself
//
// If anything else reads the normalised rows, it has kStores too, and is an epilogue for them. Each
// of the kTiles blocks that have the same rows then stores a slice.

#include "mma/direct_store.cuh"

template <class Norm>
constexpr bool kFolds = requires { Norm::kDepth; };
template <class Norm>
constexpr bool kHasParts = requires(Norm norm) { norm.parts; };

/// For each of a layer's columns: the sum of its weights as they are stored, and their unit.
struct Correction {
  const f32 *sums, *units;
};

template <class Norm>
CUPOLA_DEVICE Run<f32, 2> mean_and_scale(const Norm& norm, const RowMoments& moments) {
  const f32 given[] = {moments.sum, moments.squares};
  f32 scale;
  norm.scale.finish(0, 0, 0, given, given, &scale);
  return {moments.sum / Norm::kDepth, scale};
}

/// An epilogue on the sums of normalised rows, for those of the rows as they are. It is given a
/// row's mean and scale.
template <class Epilogue, class Norm>
class Corrected : public Epilogue {
  static constexpr int kLayers = kLayersOf<Epilogue>, kRun = Epilogue::kWidth;

 public:
  Corrected() = default;
  CUPOLA_DEVICE Corrected(const Epilogue& epilogue, const Norm& norm) : Epilogue(epilogue) {
    CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) layers_[layer] = norm.layers[layer];
  }

  template <class Index>
  CUPOLA_DEVICE void prefetch(Index batch, Index row, Index run) {
    Epilogue::prefetch(batch, row, run);
    CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) {
      const auto [sums, units] = layers_[layer];
      if constexpr (Norm::kCentred) sums_[layer] = load_run<kRun>(sums + run * kRun);
      if constexpr (Norm::kHasUnits) units_[layer] = load_run<kRun>(units + run * kRun);
    }
  }

  template <class Index>
  CUPOLA_DEVICE void finish(Index batch, Index row, Index run, const f32* sums,
                            const RowScaling& scaling) const {
    const auto [mean, scale] = scaling;
    f32 corrected[kLayers * kRun];
    CUPOLA_UNROLL for (int i = 0; i < kLayers * kRun; ++i) {
      f32 sum = sums[i];
      if constexpr (Norm::kCentred) sum = fmaf(-mean, sums_[i / kRun].at[i % kRun], sum);
      sum *= scale;
      corrected[i] = Norm::kHasUnits ? sum * units_[i / kRun].at[i % kRun] : sum;
    }
    Epilogue::finish(batch, row, run, corrected);
  }

 private:
  Correction layers_[kLayers];
  Run<f32, kRun> sums_[kLayers], units_[kLayers];
};

/// What a DirectStore runs on the sums.
template <class Epilogue, class Norm>
using EpilogueWith = Choose<kFolds<Norm>, Corrected<Epilogue, Norm>, Epilogue>;

template <class Epilogue, class Norm>
CUPOLA_DEVICE EpilogueWith<Epilogue, Norm> epilogue_with(const Epilogue& epilogue,
                                                         const Norm& norm) {
  if constexpr (kFolds<Norm>) {
    return {epilogue, norm};
  } else {
    return epilogue;
  }
}
