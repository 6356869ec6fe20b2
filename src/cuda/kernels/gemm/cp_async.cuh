#pragma once

// Matmul and convolution on tensor cores, for any factors: for each batch,
//
//   epilogue(row, column, sum over k of left(row, k) * right(column, k)).
//
// The factors are printed from the region, so a convolution is only a left factor whose rows are
// windows. A block takes a tile of the result, and with kSplit > 1 a share of the depth. Its
// threads gather the factors into a ring of stages; weights start to arrive while the previous
// kernel runs. On sm_75 the ring holds one burst of steps or two, and the next waits in registers.

#include "core/pdl.cuh"
#include "gemm/cp_async_loader.cuh"
#include "gemm/cp_async_math.cuh"
#include "gemm/row_moments.cuh"

namespace cp_async {

template <class Index>
struct Sizes {
  Index batches, rows, columns, chunks;
};

template <class Config, class Left, class Right, class Epilogue, class Norm>
CUPOLA_DEVICE void run(u32 number, Sizes<typename Config::Index> sizes, const Left& left,
                       const Right& right, const Epilogue& epilogue, const Norm& norm,
                       Trigger trigger) {
  using Index = typename Config::Index;
  constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kSplit = Config::kSplit;
  constexpr int kStages = Config::kStages, kAhead = Config::kAhead, kBurst = Config::kBurst;
  constexpr int kLayers = kLayersOf<Epilogue>, kTileResults = kColumns / kLayers;
  static_assert(kBurst <= kAhead && kStages % kBurst == 0);

  using Math = Choose<Config::kWarpgroups, WarpgroupMath<Config>, WarpMath<Config>>;
  using Tile = Pixels<Index, 1, kRows>;
  using Results =
      DirectStore<Config, EpilogueWith<Epilogue, Norm>, Tile, decltype(Math::sums), Norm>;

  auto& shared = dynamic_shared<typename Config::Shared>();

  const int rank = number % kSplit;
  const auto [down, slice] =
      cell_at<Config::kBand>(number / kSplit, {u32(sizes.batches * tiles_over(sizes.rows, kRows)),
                                               u32(tiles_over(sizes.columns, kTileResults))});
  Tile tile(1, sizes.rows, down);
  const Index batch = tile.image, column = Index(slice) * kTileResults;
  tile.image = 0;

  const Index steps = tiles_over(sizes.chunks, kStepChunks * kSplit);
  const Index first_chunk = rank * steps * kStepChunks;
  const Loader<Config, typename Config::Atom::Left, Left, kRows> lefts(
      left, batch, tile.x, sizes.rows, first_chunk, sizes.chunks);
  const Index right_rows = kLayers == 1 ? sizes.columns : (Index(slice) + 1) * kColumns;
  const Loader<Config, typename Config::Atom::Right, Right, kColumns, Results::kLaneColumns> rights(
      right, batch, kLayers * column, right_rows, first_chunk, sizes.chunks);
  constexpr int kPrefetched = Right::kIsWeight && !kCopiesAreHeld ? kStages : 0;
  const auto fetch = [&](Index step) {
    if (step < steps) {
      const u32 stage = u32(step) % kStages;
      if (step >= kPrefetched) rights.fill(shared.right[stage], step);
      lefts.fill(shared.left[stage], step);
    }
    commit_copies();
  };
  const auto fetch_burst = [&](Index first, const auto& meanwhile) {
    const u32 stage = u32(first) % kStages;
    typename decltype(lefts)::Started left_copies[kBurst];
    typename decltype(rights)::Started right_copies[kBurst];
    CUPOLA_UNROLL for (int i = 0; i < kBurst; ++i) {
      right_copies[i] = rights.start(shared.right[stage + i], first + i);
      left_copies[i] = lefts.start(shared.left[stage + i], first + i);
    }
    meanwhile();
    CUPOLA_UNROLL for (int i = 0; i < kBurst; ++i) {
      lefts.land(left_copies[i], shared.left[stage + i], first + i);
      rights.land(right_copies[i], shared.right[stage + i], first + i);
    }
    __syncthreads();
  };

  // This part overlaps the previous kernel.
  if constexpr (kSplit > 1) {
    if (threadIdx.x == 0) Results::open(shared, rank), Barrier::publish();
    arrive_in_cluster();
  }
#pragma unroll 1
  for (int step = 0; step < kPrefetched && step < steps; ++step)
    rights.fill(shared.right[step], step);
  Math math;
  Results results(epilogue_with(epilogue, norm), {tile, batch, column, sizes.columns, rank},
                  math.sums, shared);
  Moments<Config, Norm, Tile, Config::kThreads> moments(norm, tile, slice * kSplit + rank);
  lefts.prepare();
  if constexpr (kSplit > 1) wait_for_cluster();
  wait_for_previous_kernel();
  trigger.reach(Trigger::kAfterWait);

  const auto start_epilogues = [&] { results.load(), moments.load(); };
  if constexpr (kCopiesAreHeld) {
    fetch_burst(0, start_epilogues);
  } else {
    CUPOLA_UNROLL for (int step = 0; step < kAhead; ++step) fetch(step);
    start_epilogues();
  }
  if constexpr (kCopiesAreHeld) {
    const auto multiply = [&](Index first) {
      const u32 stage = u32(first) % kStages;
      math.template multiply<kBurst>(&shared.left[stage], &shared.right[stage]);
      CUPOLA_UNROLL for (int i = 0; i < kBurst; ++i)
          moments.take(&shared.left[stage + i], first + i);
    };
    Index first = 0;
#pragma unroll 1
    for (; first + kBurst < steps; first += kBurst) {
      fetch_burst(first + kBurst, [&] {
        multiply(first);
        if constexpr (kStages == kBurst) __syncthreads();
      });
    }
    if (steps > 0) multiply(first);
  } else if constexpr (Config::kPipelined) {
    // Past the end this copies zeros, as a branch would keep the copies from mixing with the math.
    math.pipeline(shared.left, shared.right, steps, [&](u32 stage, Index step) {
      rights.fill(shared.right[stage], step);
      lefts.fill(shared.left[stage], step);
      commit_copies();
    });
    trigger.reach(Trigger::kAfterLoad);
  } else {
#pragma unroll 1
    for (Index first = 0; first < steps; first += kBurst) {
      wait_for_copies<kAhead - kBurst>();
      if constexpr (Config::kWarpgroups) fence_async_proxy();
      __syncthreads();
      if (first + kBurst >= steps) trigger.reach(Trigger::kAfterLoad);
      // A stage that is fetched into was last read kLag + 1 steps ago, or never.
      const auto fetch_more = [&] {
        CUPOLA_UNROLL for (int i = 0; i < kBurst; ++i) fetch(first + kAhead + i);
      };
      const u32 stage = u32(first) % kStages;
      if constexpr (Math::kLag == 0) fetch_more();
      math.template multiply<kBurst>(&shared.left[stage], &shared.right[stage]);
      if constexpr (Math::kLag > 0) fetch_more();
      CUPOLA_UNROLL for (int i = 0; i < kBurst; ++i)
          moments.take(&shared.left[stage + i], first + i);
    }
  }
  math.finish();
  trigger.reach(Trigger::kAfterMath);

  moments.share(shared.moments);
  if constexpr (kFolds<Norm> || (kSplit == 1 && Config::kDepthGroups > 1)) __syncthreads();
  results.finish(math.sums, shared.moments, norm);
  moments.store_normalized(shared.moments);
}

}  // namespace cp_async
