#pragma once

// Which rows of a routed product a block takes. They have one expert, and number up to a tile's.
// A row's result does not depend on its place in a tile, so any order of them gives the same bits.
//
// The ids are a printed functor on [1, rows, 1]. All that are out of range count as one more
// expert, whose number is Config::kExperts.

#include "core/lanes.cuh"
#include "core/pdl.cuh"
#include "mma/scheduler.cuh"

/// Up to this many rows, a warp sees every id at once, and no kernel has to sort them first.
constexpr int kFewRows = 32;

/// Part of the rows as they are sorted by expert. An idle share has a `count` of zero.
struct Share {
  i64 expert, first, count;
};

/// What sort_rows() makes: the rows in the order of their experts, and a `count` of shares of them.
struct Listing {
  i64* rows;
  Share* shares;
  u32* count;
};

template <class Config>
constexpr u32 kSlicesOf = (Config::kWidth + Config::kColumns - 1) / Config::kColumns;

/// A tile's slice of the columns, and its share. Neighbouring tiles take neighbouring shares, which
/// then find their weights in the L2 cache.
template <class Config>
CUPOLA_DEVICE Cell cell_of(u32 tile, u32 shares) {
  return cell_at<8>(tile, {kSlicesOf<Config>, shares});
}

/// The result of an id that is out of range.
CUPOLA_DEVICE f32 not_a_number() { return __uint_as_float(0x7fc00000); }

template <class Config, class Ids>
CUPOLA_DEVICE int expert_of(const Ids& ids, typename Config::Index row) {
  i64 id[1];
  ids.compute(0, row, 0, id);
  return u64(id[0]) < Config::kExperts ? int(id[0]) : Config::kExperts;
}

/// The block calls f(row, expert) for each row.
template <class Config, class Ids, class Index, class Function>
CUPOLA_DEVICE void for_each_row(const Ids& ids, Index rows, Function f) {
  constexpr int kAtOnce = 16;  // No load could pass the store before it.
  for (Index top = threadIdx.x; top < rows; top += kAtOnce * Config::kThreads) {
    const auto row = [&](int i) { return top + i * Config::kThreads; };
    int experts[kAtOnce];
    CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      experts[i] = expert_of<Config>(ids, min(row(i), rows - 1));
    }
    CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (row(i) < rows) f(row(i), experts[i]);
    }
  }
}

/// The work of the block for one `expert`, which fills its parts of the `listing`. It counts the
/// rows of every expert up to its own, so no block waits for another.
template <class Config, class Ids>
CUPOLA_DEVICE void sort_rows(int expert, const Ids& ids, const Listing& listing,
                             typename Config::Index rows, typename Config::Index tile_rows) {
  using Index = typename Config::Index;
  using Count = Choose<sizeof(Index) == 4, u32, u64>;
  constexpr int kBins = Config::kExperts < 4096 ? Config::kExperts + 1 : 4096;
  __shared__ Count bins[kBins], earlier_rows, earlier_shares, placed;
  if (threadIdx.x == 0) earlier_rows = earlier_shares = placed = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (int lowest = 0; lowest <= expert; lowest += kBins) {
    for (int i = threadIdx.x; i < kBins; i += Config::kThreads) bins[i] = 0;
    __syncthreads();
    for_each_row<Config>(ids, rows, [&](Index, int other) {
      if (u32(other - lowest) < kBins) atomicAdd(&bins[other - lowest], Count{1});
    });
    __syncthreads();
    Count before = 0, shares = 0;
    for (int i = threadIdx.x; i < min(expert - lowest, kBins); i += Config::kThreads)
      before += bins[i], shares += (bins[i] + tile_rows - 1) / tile_rows;
    before = sum_of_lanes<32>(before), shares = sum_of_lanes<32>(shares);
    if (threadIdx.x % 32 == 0) atomicAdd(&earlier_rows, before), atomicAdd(&earlier_shares, shares);
  }
  __syncthreads();

  const Index first = earlier_rows, count = bins[expert % kBins];
  const Index shares = (count + tile_rows - 1) / tile_rows;
  for (Index i = threadIdx.x; i < shares; i += Config::kThreads) {
    const Index taken = i * tile_rows;
    listing.shares[earlier_shares + i] = {expert, first + taken, min(tile_rows, count - taken)};
  }
  if (expert == Config::kExperts && threadIdx.x == 0) *listing.count = earlier_shares + shares;
  if (count == 0) return;
  for_each_row<Config>(ids, rows, [&](Index row, int other) {
    if (other == expert) listing.rows[first + atomicAdd(&placed, Count{1})] = row;
  });
}

template <class Config, class Ids>
struct Routing {
  using Index = typename Config::Index;

  Ids ids;
  Listing listing;
  Index rows;

  CUPOLA_DEVICE u32 shares() const { return rows <= kFewRows ? rows : *listing.count; }

  /// Lists the rows of the share `number` in `listed`, which a barrier must then publish. Whole
  /// warps must call this.
  CUPOLA_DEVICE Share take(Index number, i64* listed) const {
    if (rows <= kFewRows) return led_by(number, listed);
    const Share share = listing.shares[number];
    for (int i = threadIdx.x; i < share.count; i += Config::kThreads)
      listed[i] = listing.rows[share.first + i];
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
