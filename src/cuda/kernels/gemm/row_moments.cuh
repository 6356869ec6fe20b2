#pragma once

// The mean and the scale of each row of a tile, for a product with a folded norm and a DirectStore.

#include "gemm/folded_norm.cuh"
#include "mma/stage.cuh"

/// Takes a row's moments from the stages that the product reads anyway, in kTeam adjacent lanes.
template <class Config, class Norm, int kTeam>
class StageMoments {
  using T = typename Config::Element;
  static constexpr int kChunksEach = kStepChunks / kTeam, kChunk = kChunkElements<T>;
  static constexpr int kChains = 4;  // Of additions, to hide their latency.
  static_assert(Config::kSplit == 1 && Norm::kDepth % kChunk == 0);

 public:
  CUPOLA_DEVICE void load(const Norm&, i64) {}

  /// Reads a step, and adds up the one before it while that is on its way. mma.sync could do the
  /// adding, but next to wgmma it stalls both.
  CUPOLA_DEVICE void take(const void* stage, u32 row, int step) {
    const auto chunk_at = [&](u32 chunk) {
      return reinterpret_cast<const T*>(static_cast<const u8*>(stage) + place_in_stage(row, chunk));
    };
    Run<T, kChunk> next[kChunksEach];
    CUPOLA_UNROLL for (int i = 0; i < kChunksEach; ++i) next[i] =
        load_run<kChunk>(chunk_at(first_chunk() + i));
    if (step > 0) {
      add(kStepChunks);
    } else if constexpr (Norm::kCentred) {
      origin_ = widen(*chunk_at(0));
    }
    CUPOLA_UNROLL for (int i = 0; i < kChunksEach; ++i) held_[i] = next[i];
  }

  CUPOLA_DEVICE RowMoments finish() {
    add((Norm::kDepth / kChunk - 1) % kStepChunks + 1);
    const f32 sum = total(sums_), squares = total(squares_);
    return {sum + Norm::kDepth * origin_,
            op::max(squares - sum * (sum * (1.f / Norm::kDepth)), 0.f)};
  }

 private:
  static CUPOLA_DEVICE u32 first_chunk() { return threadIdx.x % kTeam * kChunksEach; }

  /// Measured from the row's first element, the squares cannot cancel however large the mean is.
  CUPOLA_DEVICE void add(u32 chunks) {
    CUPOLA_UNROLL for (int i = 0; i < kChunksEach; ++i) {
      if (chunks < kStepChunks && first_chunk() + i >= chunks) break;
      CUPOLA_UNROLL for (int j = 0; j < kChunk; ++j) {
        const f32 x = Norm::kCentred ? widen(held_[i].at[j]) - origin_ : widen(held_[i].at[j]);
        if constexpr (Norm::kCentred) sums_[j % kChains] += x;
        squares_[j % kChains] = fmaf(x, x, squares_[j % kChains]);
      }
    }
  }

  static CUPOLA_DEVICE f32 total(const f32 (&chains)[kChains]) {
    return sum_of_lanes<kTeam>((chains[0] + chains[1]) + (chains[2] + chains[3]));
  }

  Run<T, kChunk> held_[kChunksEach];
  f32 origin_ = 0, sums_[kChains] = {}, squares_[kChains] = {};
};

/// The same from the parts that the product before has left.
template <class Norm, int kTeam>
class GivenMoments {
 public:
  CUPOLA_DEVICE void load(const Norm& norm, i64 row) {
    PartMerge<decltype(Norm::parts), kTeam> parts;
    parts.load(norm.parts, row);
    moments_ = parts.merge();
  }
  CUPOLA_DEVICE void take(const void*, u32, int) {}
  CUPOLA_DEVICE RowMoments finish() const { return moments_; }

 private:
  RowMoments moments_;
};

/// kThreads take part, from a multiple of that on.
template <class Config, class Norm, class Tile, int kThreads>
class Moments {
  using Index = typename Config::Index;
  /// The lanes that share a row.
  static constexpr int kTeam = kThreads >= 4 * Tile::kCount   ? 4
                               : kThreads >= 2 * Tile::kCount ? 2
                                                              : 1;
  static constexpr int kRunsInRow = Norm::kDepth / Norm::kWidth;
  static constexpr int kSliceRuns = (kRunsInRow + Norm::kTiles - 1) / Norm::kTiles;
  static_assert(kThreads >= Tile::kCount);

 public:
  /// This may precede the wait for the previous kernel, and load() must follow it. The block is
  /// number `slice` of those that have its rows.
  CUPOLA_DEVICE Moments(const Norm& norm, const Tile& tile, u32 slice)
      : norm_(norm), tile_(tile), slice_(slice) {
    prefetch(thread());
  }

  CUPOLA_DEVICE void load() {
    load_normalized();
    source_.load(norm_, op::max<Index>(tile_.row_of(pixel()), 0));
  }

  CUPOLA_DEVICE void take(const void* stage, int step) { source_.take(stage, pixel(), step); }

  CUPOLA_DEVICE void share(RowScaling* scalings) {
    const auto [own] = mean_and_scale(norm_, source_.finish());
    if (thread() % kTeam != 0 || thread() / kTeam >= Tile::kCount) return;
    scalings[pixel()][0] = own[0], scalings[pixel()][1] = own[1];
  }

  CUPOLA_DEVICE void store_normalized(const RowScaling* scalings) {
    if constexpr (Norm::kStores) {
#pragma unroll 1
      for (u32 number = thread(); number < Tile::kCount * kSliceRuns; number += kThreads) {
        if (number >= kThreads) prefetch(number), load_normalized();
        constexpr const f32* kNoSums = nullptr;
        if (row_ >= 0) norm_.finish(0, row_, run_, kNoSums, scalings[number / kSliceRuns]);
      }
    }
  }

 private:
  static CUPOLA_DEVICE u32 thread() { return threadIdx.x % kThreads; }
  static CUPOLA_DEVICE u32 pixel() { return op::min<u32>(thread() / kTeam, Tile::kCount - 1); }

  CUPOLA_DEVICE void prefetch(u32 number) {
    if constexpr (Norm::kStores) {
      const Index run = slice_ * kSliceRuns + number % kSliceRuns;
      row_ = run < kRunsInRow ? tile_.row_of(number / kSliceRuns) : -1;
      run_ = op::min<Index>(run, kRunsInRow - 1);
      norm_.prefetch(0, op::max<Index>(row_, 0), run_);
    }
  }

  CUPOLA_DEVICE void load_normalized() {
    if constexpr (Norm::kStores) norm_.load(0, op::max<Index>(row_, 0), run_);
  }

  Norm norm_;
  const Tile tile_;
  const u32 slice_;
  Index row_, run_;
  Choose<kHasParts<Norm>, GivenMoments<Norm, kTeam>, StageMoments<Config, Norm, kTeam>> source_;
};

template <class Config, class Norm, class Tile, int kThreads>
  requires(!kFolds<Norm>)
class Moments<Config, Norm, Tile, kThreads> {
 public:
  CUPOLA_DEVICE Moments(const Norm&, const Tile&, u32) {}
  CUPOLA_DEVICE void load() {}
  CUPOLA_DEVICE void take(const void*, int) {}
  CUPOLA_DEVICE void share(RowScaling*) {}
  CUPOLA_DEVICE void store_normalized(const RowScaling*) {}
};
