#pragma once

// A norm on either side of a layer of gemm/persistent.cuh. These are a warp's, for one tile. As in
// gemm/persistent_store.cuh, a lane has two rows of each block of sums, and a quarter of each
// panel.

#include "gemm/folded_norm.cuh"
#include "gemm/persistent_store.cuh"

namespace persistent {

/// Measures the rows for a LaterNorm, as they are stored. The tile is one part.
template <class Layer, class Norm>
class TileMeasure {
  using Results = PanelStore<Layer>;
  using Result = typename Layer::Config::Result;

 public:
  CUPOLA_DEVICE void add(int i, int panel, const typename Results::Values& values) {
    constexpr int kCount = Layer::kPanelColumns / 4;
    CUPOLA_UNROLL for (int half = 0; half < 2; ++half) {
      const auto* stored = reinterpret_cast<const Result*>(values[half]);
      if (panel == 0) rows_[i][half].start(widen(stored[0]));
      CUPOLA_UNROLL for (int e = 0; e < kCount; ++e) rows_[i][half].add(widen(stored[e]));
    }
  }

  CUPOLA_DEVICE void store(const Norm& norm, const Results& results, const Place& corner) const {
    CUPOLA_UNROLL for (int k = 0; k < 2 * Results::kDown; ++k) {
      const auto [row, is_inside] = results.row_of(k / 2, k % 2);
      rows_[k / 2][k % 2].store(norm, u32(corner.column) / Norm::kColumns, row, is_inside);
    }
  }

 private:
  PartMeasure<Norm, 4> rows_[Results::kDown][2];
};

/// Applies a folded norm with parts. Its weights are centred and nearly always in units of one, so
/// a Correction changes the sums by less than the weights' rounding does, unless a row's mean is
/// larger than its spread. Most tiles skip it, and then the norm costs their epilogue nothing.
template <class Layer, class Norm>
class TileNorm {
  using Config = typename Layer::Config;
  using Results = PanelStore<Layer>;
  static constexpr int kDown = Results::kDown, kUnitsEach = Config::kColumns / 32;

 public:
  /// Starts the loads, which merge() is the first to need.
  CUPOLA_DEVICE TileNorm(const Norm& norm, const Results& results, const Place& corner)
      : norm_(norm), column_(corner.column) {
    CUPOLA_UNROLL for (int k = 0; k < 2 * kDown; ++k) parts_[k].load(
        norm.parts, results.row_of(k / 2, k % 2).row);
    if constexpr (Norm::kHasUnits) {
      CUPOLA_UNROLL for (int k = 0; k < Layer::kLayers * kUnitsEach; ++k) units_[k] =
          norm.layers[k / kUnitsEach].units[column_at(k % kUnitsEach * 32 + threadIdx.x % 32)];
    }
  }

  CUPOLA_DEVICE void merge() {
    bool is_unusual = false;
    CUPOLA_UNROLL for (int k = 0; k < 2 * kDown; ++k) {
      const RowMoments moments = parts_[k].merge();
      scalings_[k] = mean_and_scale(norm_, moments);
      if constexpr (Norm::kCentred) is_unusual |= moments.sum * mean(k) > moments.squares;
    }
    if constexpr (Norm::kHasUnits) {
      CUPOLA_UNROLL for (const f32 unit : units_) is_unusual |= unit != 1;
    }
    needs_correction_ = __any_sync(~0u, is_unusual);
  }

  CUPOLA_DEVICE void correct(typename Results::WarpSums& sums) const {
    constexpr int kPanel = Layer::kPanelColumns, kQuarter = kPanel / 4;
    if (!needs_correction_) return;
    unrolled<Layer::kSumColumns / kPanel>([&](int panel) {
      const auto [weights, units] = norm_.layers[panel * kPanel / Config::kColumns];
      CUPOLA_UNROLL for (int e = 0; e < kQuarter; ++e) {
        const u32 column =
            column_at(panel * kPanel % Config::kColumns + threadIdx.x % 4 * kQuarter + e);
        CUPOLA_UNROLL for (int k = 0; k < 2 * kDown; ++k) {
          f32& sum = sums[(k / 2 * Layer::kSumColumns + panel * kPanel) / kMmaColumns + e / 2]
                         .at[k % 2][e % 2];
          if constexpr (Norm::kCentred) sum = fmaf(-mean(k), weights[column], sum);
          if constexpr (Norm::kHasUnits) sum *= units[column];
        }
      }
    });
  }

  CUPOLA_DEVICE f32 scale(int i, int half) const { return scalings_[2 * i + half].at[1]; }

 private:
  CUPOLA_DEVICE f32 mean(int k) const { return scalings_[k].at[0]; }
  CUPOLA_DEVICE u32 column_at(u32 in_tile) const {
    return op::min<u32>(column_ + in_tile, Config::kResultColumns - 1);
  }

  const Norm& norm_;
  const u32 column_;
  PartMerge<decltype(Norm::parts), 4> parts_[2 * kDown];
  f32 units_[Layer::kLayers * kUnitsEach];
  Run<f32, 2> scalings_[2 * kDown];
  bool needs_correction_;
};

template <class Layer, class Norm>
  requires(!kFolds<Norm>)
class TileNorm<Layer, Norm> {
 public:
  CUPOLA_DEVICE TileNorm(const Norm&, const PanelStore<Layer>&, const Place&) {}
  CUPOLA_DEVICE void merge() {}
};

}  // namespace persistent
