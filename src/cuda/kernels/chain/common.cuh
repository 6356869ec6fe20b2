#pragma once

// What the two forms of a chain share. A chain is two matmuls by weights with scalar work between
// them. The hidden values never leave the registers: a chunk of them is summed, activated, and at
// once multiplied into the result.
//
// With kTransposedInput the input's rows are adjacent in memory, and with kTransposedResult the
// result's are.
//
// Config::Atom is the first product's, and Config::Second::Atom the second's. They differ only in
// eight bits. The hidden values are then quantised as they become an operand, and nothing is
// transposed.

#include "core/pdl.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"
#include "mma/scheduler.cuh"

namespace chain {

constexpr int ceil_div(int size, int tile) { return (size + tile - 1) / tile; }

template <class Index>
struct Sizes {
  Index batches, rows;
  bool backwards;
};

/// The tiles of kRows rows that a block's kTakers warps or warpgroups take.
template <class Index, int kRows, int kTakers>
class Tiles {
 public:
  struct Tile {
    Index batch, row;
    bool is_spare;
  };

  CUPOLA_DEVICE Tiles(Worker worker, Sizes<Index> sizes)
      : across_(tiles_over(sizes.rows, kRows)),
        scheduler_(worker, sizes.batches * across_, sizes.backwards),
        rounds_(scheduler_.rounds()) {}

  CUPOLA_DEVICE u32 rounds() const { return rounds_; }

  CUPOLA_DEVICE Tile at(u32 round, u32 taker) const {
    const u32 number = scheduler_.tile(round, taker);
    return {Index(number / across_), Index(number % across_) * kRows,
            !scheduler_.has(round, taker)};
  }

 private:
  const u32 across_;
  const TileScheduler<TileOrder{.takers = kTakers}> scheduler_;
  const u32 rounds_;
};

// The scalar work that follows each product is an epilogue on single elements, from kSums sums. It
// is given kConstants constants for each column, which are in shared memory because the tiles would
// push them out of the cache.

template <class Work, int kThreads, class Constants>
CUPOLA_DEVICE void fetch_constants(Constants& constants, const f32* table) {
  if constexpr (Work::kConstants > 0) copy_array<kThreads>(constants, table);
}

/// `column` is the first of this lane's two. A gate's further sums are `apart` accumulators on.
template <class Work, int kRoom, int kColumns, class Sum>
CUPOLA_DEVICE Accumulator apply(const f32 (&constants)[kRoom][kColumns],
                                const AccumulatorOf<Sum>* sums, int apart, int column) {
  Run<f32, 2> pairs[kRoom];
  CUPOLA_UNROLL for (int c = 0; c < Work::kConstants; ++c) {
    pairs[c] = load_run<2>(&constants[c][column]);
  }
  Accumulator result;
  CUPOLA_UNROLL for (int i = 0; i < 4; ++i) {
    Sum own_sums[Work::kSums];
    f32 own_constants[kRoom];
    CUPOLA_UNROLL for (int s = 0; s < Work::kSums; ++s) {
      own_sums[s] = sums[s * apart].at[i / 2][i % 2];
    }
    CUPOLA_UNROLL for (int c = 0; c < Work::kConstants; ++c) {
      own_constants[c] = pairs[c].at[i % 2];
    }
    Work{}.finish(0, 0, 0, own_sums, own_constants, &result.at[i / 2][i % 2]);
  }
  return result;
}

/// Hidden columns from kHidden on have zeros for weights, which would not cancel a NaN.
template <int kHidden>
CUPOLA_DEVICE void clear_padding(Accumulator& hidden, int column) {
  CUPOLA_UNROLL for (auto& pair : hidden.at) {
    CUPOLA_UNROLL for (int j = 0; j < 2; ++j) pair[j] = column + j < kHidden ? pair[j] : 0;
  }
}

/// The run of kWidth that starts at a `row` and `column` of the product, however the result lies.
template <class Config, int kWidth, class Index = typename Config::Index>
CUPOLA_DEVICE Spot<Index> locate(Index batch, Index row, Index rows, Index column) {
  constexpr bool kTransposed = Config::kTransposedResult;
  const bool is_inside = (row < rows) & (column < Config::kResultColumns);

  return {batch, kTransposed ? column : row, quotient<Index>(kTransposed ? row : column, kWidth),
          is_inside};
}

}  // namespace chain
