#pragma once

// Which rows of a routed product a block takes. They have one expert, and number up to a tile's.
// A row's result does not depend on its place in a tile, so any order of them gives the same bits.
//
// The ids are a printed functor on [1, rows, 1]. All that are out of range count as one more
// expert, whose number is Config::kExperts.

#include "core/pdl.cuh"

/// Up to this many rows, a warp sees every id at once, and no kernel has to sort them first.
constexpr int kFewRows = 32;

/// Part of the rows as they are sorted by expert. The `count` of an idle share is not positive.
struct Share {
  i64 expert, first, count;
};

template <class Config, class Ids>
CUPOLA_DEVICE int expert_of(const Ids& ids, typename Config::Index row) {
  i64 id[1];
  ids.compute(0, row, 0, id);
  return u64(id[0]) < Config::kExperts ? int(id[0]) : Config::kExperts;
}

/// The work of the block for one `expert`, which fills its parts of `sorted` and of `shares`.
///
/// Its shares start at `expert + earlier rows / tile_rows`. That leaves each expert room enough,
/// and needs no sum over the others' tiles.
template <class Config, class Ids>
CUPOLA_DEVICE void sort_rows(const Ids& ids, i64* sorted, Share* shares, int expert,
                             typename Config::Index rows, typename Config::Index tile_rows) {
  using Index = typename Config::Index;
  using Count = Choose<sizeof(Index) == 4, u32, u64>;
  __shared__ Count earlier, own, placed;
  if (threadIdx.x == 0) earlier = own = placed = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  Count less = 0, equal = 0;
#pragma unroll 8
  for (Index row = threadIdx.x; row < rows; row += Config::kThreads) {
    const int other = expert_of<Config>(ids, row);
    less += other < expert;
    equal += other == expert;
  }
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    less += __shfl_xor_sync(~0u, less, lanes);
    equal += __shfl_xor_sync(~0u, equal, lanes);
  }
  if (threadIdx.x % 32 == 0) atomicAdd(&earlier, less), atomicAdd(&own, equal);
  __syncthreads();

  const Index first = earlier, count = own;
  const Index tiles = (first + count) / tile_rows - first / tile_rows + 1;
  for (Index tile = threadIdx.x; tile < tiles; tile += Config::kThreads) {
    const Index taken = tile * tile_rows;
    shares[expert + first / tile_rows + tile] = {expert, first + taken,
                                                 min(tile_rows, count - taken)};
  }
  if (count == 0) return;
  constexpr int kAtOnce = 8;  // No load could pass the store before it.
  for (Index top = threadIdx.x; top < rows; top += kAtOnce * Config::kThreads) {
    const auto row = [&](int i) { return top + i * Config::kThreads; };
    bool is_own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      is_own[i] = expert_of<Config>(ids, min(row(i), rows - 1)) == expert & row(i) < rows;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (is_own[i]) sorted[first + atomicAdd(&placed, Count{1})] = row(i);
    }
  }
}

template <class Config, class Ids>
struct Routing {
  using Index = typename Config::Index;

  Ids ids;
  const i64* sorted;
  const Share* shares;
  Index rows;

  /// Lists the rows of the share `number` in `listed`, which a barrier must then publish. Whole
  /// warps must call this.
  CUPOLA_DEVICE Share take(Index number, i64* listed) const {
    if (rows <= kFewRows) return led_by(number, listed);
    const Share share = shares[number];
    for (int i = threadIdx.x; i < share.count; i += Config::kThreads)
      listed[i] = sorted[share.first + i];
    return share;
  }

 private:
  /// Few rows have a share each. It is idle unless the row is the first of a tile.
  CUPOLA_DEVICE Share led_by(int leader, i64* listed) const {
    const int lane = threadIdx.x % 32;
    const int own = lane < rows ? expert_of<Config>(ids, lane) : -1;
    const int expert = __shfl_sync(~0u, own, leader);
    const u32 alike = __ballot_sync(~0u, own == expert);
    const auto rank = [&](int row) { return __popc(alike & ((1u << row) - 1)); };
    const int first = rank(leader), place = rank(lane) - first;
    if (first % Config::kRows != 0) return {};
    if (threadIdx.x < 32 && own == expert && u32(place) < Config::kRows) listed[place] = lane;
    return {expert, first, min(Config::kRows, __popc(alike) - first)};
  }
};
