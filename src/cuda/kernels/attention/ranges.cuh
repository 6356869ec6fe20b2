#pragma once

// The range of keys that each tile of queries must read. tactics/attention/ranges.h gives the idea.
//
// Squared norms are compared by their bits, by which a NaN is larger than any number.

#include "attention/common.cuh"
#include "core/copy.cuh"
#include "core/pdl.cuh"

namespace attention {

/// Each leaves a chunk with its largest squared norms: of a query, a key and a value.
constexpr int kNormBlocks = 256;

CUPOLA_DEVICE u32 largest_in_warp(u32 bits) {
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, lanes));
  return bits;
}

/// The `count` rows of [batch, token, head, kLength], which are whole, aligned chunks.
template <class T, int kLength, class Index>
struct Rows {
  Heads<const T> tensor;
  Index count, tokens, heads;

  /// Of a block's share. A team of lanes takes kAtOnce rows at a time.
  template <int kThreads>
  CUPOLA_DEVICE u32 largest_square(u32 block) const {
    constexpr int kChunk = kChunkElements<T>, kLanes = 8, kTeams = kThreads / kLanes, kAtOnce = 4;
    constexpr int kShare = kAtOnce * kTeams;
    u32 largest = 0;
    for (Index first = block * kShare; first < count; first += kNormBlocks * kShare) {
      f32 squares[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const T* const row = at(min(first + Index(i * kTeams + threadIdx.x / kLanes), count - 1));
#pragma unroll
        for (int left = 0; left < kLength; left += kLanes * kChunk) {
          const int column = left + threadIdx.x % kLanes * kChunk;
          const auto chunk = column < kLength ? load_run<kChunk>(row + column) : Run<T, kChunk>{};
#pragma unroll
          for (const T x : chunk.at) squares[i] += widen(x) * widen(x);
        }
      }
#pragma unroll
      for (f32 square : squares) {
        largest = max(largest, __float_as_uint(sum_of_lanes<kLanes>(square)));
      }
    }
    return largest_in_warp(largest);
  }

  /// Rows are counted as they lie in memory.
  CUPOLA_DEVICE const T* at(Index row) const {
    const Index batch = row / (tokens * heads), own = row % (tokens * heads);
    return tensor.head_stride < tensor.token_stride ? tensor.at(batch, own / heads, own % heads)
                                                    : tensor.at(batch, own % tokens, own / tokens);
  }
};

template <int kThreads, class... Operands>
CUPOLA_DEVICE void take_norms(u32 block, u32* norms, const Operands&... operands) {
  __shared__ u32 by_warp[kThreads / 32][3];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const u32 own[3] = {operands.template largest_square<kThreads>(block)...};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32][i] = own[i];
  }
  __syncthreads();
  if (threadIdx.x >= 4) return;
  u32 largest = 0;
  for (const auto& warp : by_warp) largest = max(largest, warp[threadIdx.x % 3]);
  norms[block * 4 + threadIdx.x] = largest;
}

/// Whether all is finite, and a hidden score lies so far below a shown one that its weight is zero.
CUPOLA_DEVICE bool hidden_keys_weigh_nothing(const u32* norms, f32 scale, f32 fill) {
  u32 largest[3] = {};
#pragma unroll
  for (int first = 0; first < kNormBlocks; first += 32) {
    const Run<u32, 4> block = load_run<4>(norms + (first + threadIdx.x) * 4);
#pragma unroll
    for (int i = 0; i < 3; ++i) largest[i] = max(largest[i], block.at[i]);
  }
  const auto norm = [&](int i) { return sqrtf(__uint_as_float(largest_in_warp(largest[i]))); };
  // No product passes this, by Cauchy and Schwarz, even where squares have underflowed. Two scores
  // differ by less than three times it, scaled, whatever the rounding.
  constexpr f32 kTiny = 1e-17f, kHuge = 1e37f, kWeightless = 1024;
  const f32 product = (norm(0) + kTiny) * (norm(1) + kTiny), values = norm(2);
  const f32 spread = 3 * product * fabsf(scale) + kWeightless;
  return product < kHuge && values < kHuge && spread < fminf(-fill, kHuge);
}

/// A block is a warp, and finds the range for one tile of kQueries. `shown` has two numbers for
/// each query of each sequence: how far its first shown key is from the end, and its last from the
/// start, counting that key. Without `shown`, the keys after a query are the hidden ones.
template <int kQueries, class Index>
CUPOLA_DEVICE void find_range(u32 block, KeyRange* ranges, const u32* norms, const i32* shown,
                              Index queries, i32 keys, f64 scale, f64 fill) {
  const u32 tiles = (queries + kQueries - 1) / kQueries;
  const Index top = Index(block % tiles) * kQueries;
  wait_for_previous_kernel();
  let_next_kernel_start();
  u32 from_end = 0, end = 0;
  for (Index query = top + threadIdx.x; query < min(top + kQueries, queries); query += 32) {
    Run<i32, 2> own = shown ? load_run<2>(shown + (i64{block / tiles} * queries + query) * 2)
                            : Run<i32, 2>{keys, i32(min(query + 1, Index{keys}))};
    // Under a finite fill, a row that is shown no key attends to them all.
    if (own.at[1] == 0 && fill != minus_infinity()) own = {keys, keys};
    from_end = max(from_end, u32(own.at[0]));
    end = max(end, u32(own.at[1]));
  }
  KeyRange range{keys - i32(largest_in_warp(from_end)), i32(largest_in_warp(end))};
  if (range.end == 0) range = {0, min(keys, 1)};
  if (!hidden_keys_weigh_nothing(norms, scale, fill)) range = {0, keys};
  if (threadIdx.x == 0) ranges[block] = range;
}

}  // namespace attention
