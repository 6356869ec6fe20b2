#pragma once

// A layer norm or an RMS norm inside the product that follows it. The product multiplies the rows
// as they are, by weights that hold the norm's scale, and its epilogue corrects each sum by the
// row's moments. Those are taken here, from the stages that the product reads anyway.

#include "mma/direct_store.cuh"
#include "mma/stage.cuh"

/// For a product with no norm.
struct NoNorm {};

/// Norm is printed. It has kDepth, the length of a row, and kCentred. If anything else reads the
/// normalised rows, it has kStores too, and is an epilogue for them: each of the kTiles blocks that
/// have the same rows then stores a slice. kThreads take part, from a multiple of that on.
template <class Config, class Norm, class Tile, int kThreads>
class Moments {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  /// The lanes that share a row, and the chunks of a step that each takes.
  static constexpr int kTeam = kThreads >= 4 * Tile::kCount   ? 4
                               : kThreads >= 2 * Tile::kCount ? 2
                                                              : 1;
  static constexpr int kChunksEach = kStepChunks / kTeam, kChunk = kChunkElements<T>;
  static constexpr int kChains = 4;  // Of additions, to hide their latency.
  static constexpr int kRunsInRow = Norm::kDepth / Norm::kWidth;
  static constexpr int kSliceRuns = (kRunsInRow + Norm::kTiles - 1) / Norm::kTiles;
  static_assert(Config::kSplit == 1 && Norm::kDepth % kChunk == 0 && kThreads >= Tile::kCount);

 public:
  /// This may precede the wait for the previous kernel, and load() must follow it.
  CUPOLA_DEVICE Moments(const Norm& norm, const Tile& tile, u32 slice)
      : norm_(norm), tile_(tile), slice_(slice) {
    prefetch(thread());
  }

  CUPOLA_DEVICE void load() {
    if constexpr (Norm::kStores) norm_.load(0, op::max<Index>(row_, 0), run_);
  }

  /// Reads a step, and adds up the one before it while that is on its way. mma.sync could do the
  /// adding, but next to wgmma it stalls both.
  CUPOLA_DEVICE void take(const void* stage, int step) {
    const u32 row = op::min<u32>(thread() / kTeam, Tile::kCount - 1);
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

  /// Leaves each row's sum, and its sum of squares (about the mean, if centred).
  CUPOLA_DEVICE void share(RowMoments* moments) {
    add((Norm::kDepth / kChunk - 1) % kStepChunks + 1);
    const f32 sum = total(sums_), squares = total(squares_);
    if (thread() % kTeam != 0 || thread() / kTeam >= Tile::kCount) return;
    RowMoments& row = moments[thread() / kTeam];
    row[0] = sum + Norm::kDepth * origin_;
    row[1] = op::max(squares - sum * (sum * (1.f / Norm::kDepth)), 0.f);
  }

  CUPOLA_DEVICE void store_normalized(const RowMoments* moments) {
    if constexpr (Norm::kStores) {
#pragma unroll 1
      for (u32 number = thread(); number < Tile::kCount * kSliceRuns; number += kThreads) {
        if (number >= kThreads) prefetch(number), load();
        constexpr const f32* kNoSums = nullptr;
        if (row_ >= 0) norm_.finish(0, row_, run_, kNoSums, moments[number / kSliceRuns]);
      }
    }
  }

 private:
  static CUPOLA_DEVICE u32 thread() { return threadIdx.x % kThreads; }

  static CUPOLA_DEVICE u32 first_chunk() { return thread() % kTeam * kChunksEach; }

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
    f32 sum = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    CUPOLA_UNROLL for (int lanes = 1; lanes < kTeam; lanes *= 2) sum +=
        __shfl_xor_sync(~0u, sum, lanes);
    return sum;
  }

  CUPOLA_DEVICE void prefetch(u32 number) {
    if constexpr (Norm::kStores) {
      const Index run = slice_ * kSliceRuns + number % kSliceRuns;
      row_ = run < kRunsInRow ? tile_.row_of(number / kSliceRuns) : -1;
      run_ = op::min<Index>(run, kRunsInRow - 1);
      norm_.prefetch(0, op::max<Index>(row_, 0), run_);
    }
  }

  Norm norm_;
  const Tile tile_;
  const u32 slice_;
  Index row_, run_;
  Run<T, kChunk> held_[kChunksEach];
  f32 origin_ = 0, sums_[kChains] = {}, squares_[kChains] = {};
};

template <class Config, class Tile, int kThreads>
class Moments<Config, NoNorm, Tile, kThreads> {
 public:
  CUPOLA_DEVICE Moments(const NoNorm&, const Tile&, u32) {}
  CUPOLA_DEVICE void load() {}
  CUPOLA_DEVICE void take(const void*, int) {}
  CUPOLA_DEVICE void share(RowMoments*) {}
  CUPOLA_DEVICE void store_normalized(const RowMoments*) {}
};
