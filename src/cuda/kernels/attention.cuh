#pragma once

// What the forms of attention share: the operands, each block's part of the work, and the online
// softmax. A form is a function template over a Config, which has at least:
//
//   Element, Mask     the operands' types; Mask is void if there is none
//   kDepth, kWidth    the head size of queries and keys, and of values
//   kCausal
//   kQueries          a block computes this many rows of one head's result,
//   kColumns          and this many of its columns,
//   kKeys             taking this many keys at a time
//   kThreads, kSharedBytes

#include "types.cuh"

namespace attention {

/// [batch, token, head, head size], with the last axis contiguous. Strides are in elements.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, token_stride, head_stride;

  CUPOLA_DEVICE T* at(i64 batch, i64 token, i64 head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

template <class T>
struct Mask {
  const T* data;
  i64 batch_stride, head_stride, query_stride, key_stride;
};

/// Forms are inlined into the kernel that makes this, so whatever is constant here is folded.
template <class Config>
struct Arguments {
  Heads<const typename Config::Element> query, key, value;
  Mask<typename Config::Mask> mask;
  Heads<typename Config::Element> result;
  i64 batches, queries, keys, heads, heads_per_group;
  f64 scale;
};

CUPOLA_DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

/// How many of the kSize positions from `first` on come before `end`.
template <int kSize>
CUPOLA_DEVICE int count_before(i64 end, i64 first) {
  return static_cast<int>(max(i64{0}, min(end - first, i64{kSize})));
}

/// What a mask's element adds to its score.
template <class Real, class T>
CUPOLA_DEVICE Real to_bias(T element) {
  if constexpr (is_same<T, bool>) {
    return element ? 0 : minus_infinity();
  } else if constexpr (sizeof(T) > sizeof(Real)) {
    // The lowest value must stay finite: a row of it attends evenly, and not to nothing.
    constexpr T kLowest = -0x1.fffffep127;
    return static_cast<Real>(element < kLowest && element != minus_infinity() ? kLowest : element);
  } else {
    return widen(element);
  }
}

/// This block's part of the result. The grid has one block for each, all along x.
template <class Config>
struct Work {
  using T = typename Config::Element;

  const Arguments<Config>& arguments;
  i64 batch, head, first_query;
  int first_column;
  int queries, columns;  ///< Those that lie inside the result.
  i64 keys;              ///< No query here sees a key beyond these.

  CUPOLA_DEVICE explicit Work(const Arguments<Config>& all) : arguments(all) {
    constexpr u32 kParts = (Config::kWidth + Config::kColumns - 1) / Config::kColumns;
    __builtin_assume(threadIdx.x < Config::kThreads);
    const u32 tiles = (all.queries + Config::kQueries - 1) / Config::kQueries;
    const u32 heads = all.heads, block = blockIdx.x / (kParts > 0 ? kParts : 1);
    u32 tile = block % tiles, sequence = block / tiles;
    if constexpr (Config::kCausal) {
      // Later queries take longer, so they start first, across a band of heads that is narrow
      // enough for its keys to stay in the L2 cache.
      constexpr u32 kBand = 16;
      const u32 first = sequence / kBand * kBand, place = block - first * tiles;
      const u32 band = min(kBand, static_cast<u32>(all.batches) * heads - first);
      tile = tiles - 1 - place / band;
      sequence = first + place % band;
    }
    batch = sequence / heads;
    head = sequence % heads;
    first_query = i64{tile} * Config::kQueries;
    first_column = (blockIdx.x - block * kParts) * Config::kColumns;
    queries = tile_size<Config::kQueries>(all.queries, first_query);
    columns = tile_size<Config::kColumns>(Config::kWidth, first_column);
    keys = Config::kCausal ? min(all.keys, first_query + queries) : all.keys;
  }

  // A `row` counts from the block's first query, and a key from the start of the sequence.

  CUPOLA_DEVICE const T* query() const { return arguments.query.at(batch, first_query, head); }
  CUPOLA_DEVICE const T* key(i64 key) const { return arguments.key.at(batch, key, group()); }
  CUPOLA_DEVICE const T* value(i64 key) const {
    return arguments.value.at(batch, key, group()) + first_column;
  }
  CUPOLA_DEVICE T* result(int row) const {
    return arguments.result.at(batch, first_query + row, head) + first_column;
  }

  /// How many keys of the tile that starts at `key` exist.
  CUPOLA_DEVICE int keys_from(i64 key) const {
    return tile_size<Config::kKeys>(arguments.keys, key);
  }

  /// How many of those the causal rule lets `row` see.
  CUPOLA_DEVICE int keys_seen(int row, i64 key) const {
    if (!Config::kCausal) return keys_from(key);
    return count_before<Config::kKeys>(min(arguments.keys, first_query + row + 1), key);
  }

  /// What the mask adds to a row's score for key `offset` of the tile that starts at `key`.
  template <class Real>
  CUPOLA_DEVICE Real bias(int row, i64 key, int offset) const {
    if constexpr (!is_same<typename Config::Mask, void>) {
      const auto& mask = arguments.mask;
      const i64 start = batch * mask.batch_stride + head * mask.head_stride +
                        (first_query + min(row, queries - 1)) * mask.query_stride +
                        key * mask.key_stride;
      typename Config::Mask element{};
      if (offset < keys_from(key)) element = mask.data[start + offset * mask.key_stride];
      return to_bias<Real>(element);
    } else {
      return 0;
    }
  }

  /// Not so for a mask of padding, which one load then serves for many rows.
  CUPOLA_DEVICE bool bias_varies_by_row() const { return arguments.mask.query_stride != 0; }

 private:
  CUPOLA_DEVICE i64 group() const {
    return static_cast<u32>(head) / static_cast<u32>(arguments.heads_per_group);
  }

  /// The first test lets a constant extent that leaves no partial tile give a constant.
  template <int kSize>
  static CUPOLA_DEVICE int tile_size(i64 extent, i64 first) {
    return extent > 0 && extent % kSize == 0 ? kSize : count_before<kSize>(extent, first);
  }
};

/// The softmax of one row, whose scores come a tile at a time to kLanes adjacent lanes.
/// Math has reciprocal(x), and exponential(x) in whatever base the scores are.
///
/// A score must come rounded, as from fma(). A bare product could fuse with the subtraction of the
/// peak, and leave a large score's rounding error in the exponent.
///
/// A NaN score never becomes the peak, but its weight is NaN, and so then is the row's result.
template <class Real, int kLanes, class Math>
struct Softmax {
  Real peak = minus_infinity();  ///< The row's largest score so far.
  Real total = 0;                ///< The sum of this lane's weights, relative to the peak.

  /// Takes in each lane's largest score of a new tile. Returns the factor that brings sums over
  /// the earlier tiles to the new peak.
  CUPOLA_DEVICE Real raise_peak(Real largest) {
#pragma unroll
    for (int i = 1; i < kLanes; i *= 2) largest = fmax(largest, __shfl_xor_sync(~0u, largest, i));
    const Real previous = peak;
    peak = fmax(peak, largest);
    const Real factor = relative(previous);
    total *= factor;
    return factor;
  }

  CUPOLA_DEVICE Real weigh(Real score) {
    const Real weight = relative(score);
    total += weight;
    return weight;
  }

  /// After the last tile, makes `total` the whole row's.
  CUPOLA_DEVICE void sum_lanes() {
#pragma unroll
    for (int i = 1; i < kLanes; i *= 2) total += __shfl_xor_sync(~0u, total, i);
  }

  /// A row that has seen only -inf has weights of zero.
  CUPOLA_DEVICE Real relative(Real score) const {
    return Math::exponential(score - (peak == minus_infinity() ? 0 : peak));
  }

  CUPOLA_DEVICE Real normaliser() const { return total == 0 ? 0 : Math::reciprocal(total); }
};

}  // namespace attention
