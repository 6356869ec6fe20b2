#pragma once

// What the forms of attention share: the operands, each block's part of the work, and the online
// softmax. A form is a function template over a Config, which has at least:
//
//   Element, Bias     the operands' types
//   kMasked, kBiased  whether there is a boolean mask, and a bias,
//   kMaskVaries,      and whether each differs between rows, as one of padding does not
//   kBiasVaries
//   Scorer            NoScorer, or the functor that computes the bias
//   kEdited           whether what that gives is the whole score, and not added to the product
//   kHidesFuture      whether the keys after a query are hidden, as if by a mask
//   kReplaces         what the fill stands in for where a key is hidden
//   kSafe             whether a row of -inf gives zeros, and not NaN
//   Index             holds any size
//   kDepth, kWidth    the head size of queries and keys, and of values
//   kCausal
//   kHeadsOutside     whether the result is [batch, head, token, ..], not [batch, token, head, ..]
//   kPacked           1, or the heads of a group. The result's rows are then each query's in turn
//                     for all of those, which so share one read of the keys and values.
//   kQueries          a block computes this many rows of a head's or a group's result,
//   kColumns          and this many of its columns,
//   kKeys             taking this many keys at a time
//   kSplit            at most this many blocks take turns at the tiles of keys.
//   kRanged           whether a block keeps to a range of the keys. See attention/ranges.cuh.
//   kTop, kWeightStep if kTop is not 0, the normalised weights are rounded to at most that many
//   such
//                     steps. A first sweep over the keys then only finds each row's total.
//   kThreads, Shared

#include "core/lanes.cuh"
#include "core/scalar.cuh"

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

enum class Replaces { nothing, product, score };

/// A boolean mask, or a bias.
template <class T>
struct Mask {
  const T* data;
  i64 batch_stride, head_stride, query_stride, key_stride;
};

/// For operands that are quantised, a head's factors for its scores and for its result.
struct HeadScales {
  const f32* data;
  i64 head_stride;

  CUPOLA_DEVICE f32 of_scores(i64 head) const { return data ? data[head * head_stride] : 1; }
  CUPOLA_DEVICE f32 of_result(i64 head) const { return data ? data[head * head_stride + 1] : 1; }
};

/// A scorer is printed by tactics/attention/scorer.h. A copy of it serves one thread in one row.
/// The keys come in strips of several steps, in each of which the thread has a run at `column`.
///
///   start()                          loads what is the same in every strip
///   load()                           loads a little for the `strip`, ahead of its product
///   finish(step, products, results)  does the rest for one run
struct NoScorer {};
template <class Config>
constexpr bool kHasScorer = !is_same<typename Config::Scorer, NoScorer>;

/// The keys from `first` up to `end`.
struct alignas(8) KeyRange {
  i32 first, end;
};

/// Forms are inlined into the kernel that makes this, so whatever is constant here is folded.
template <class Config>
struct Arguments {
  Heads<const typename Config::Element> query, key, value;
  Mask<bool> mask;
  Mask<typename Config::Bias> bias;

  typename Config::Index batches, queries, keys, heads, heads_per_group;
  typename Config::Index split;  ///< How many do at these sizes. See attention/partials.cuh.
  f64 scale, fill;
  HeadScales scales;
  typename Config::Scorer scorer;
  Mask<KeyRange> ranges;  ///< Its queries are whole tiles.

  /// A softmax over no keys at all gives no NaN, and nor may one over a share of them.
  CUPOLA_DEVICE bool is_safe() const { return Config::kSafe || Config::kSplit > 1 || keys == 0; }
};

CUPOLA_DEVICE f32 minus_infinity() { return __uint_as_float(0xff800000); }

/// How many of the kSize positions from `first` on come before `end`; less than one if none does.
///
/// It is not clamped at zero, nor ever compared with kSize: on sm_90, the assembler of CUDA 13.0
/// can give the wrong answer to whether a clamped i32 equals its upper bound.
template <int kSize, class Index>
CUPOLA_DEVICE int count_before(Index end, Index first) {
  return static_cast<int>(min(end - first, Index{kSize}));
}

/// What a bias's element adds to its score.
template <class Real, class T>
CUPOLA_DEVICE Real to_bias(T element) {
  if constexpr (sizeof(T) > sizeof(Real)) {
    // The lowest value must stay finite: a row of it attends evenly, and not to nothing.
    constexpr T kLowest = -0x1.fffffep127;
    return static_cast<Real>(element < kLowest && element != minus_infinity() ? kLowest : element);
  } else {
    return widen(element);
  }
}

/// One block's part of the result. Unless a form says otherwise, the grid has a block for each.
template <class Config>
struct Work {
  using T = typename Config::Element;
  using Index = typename Config::Index;

  const Arguments<Config>& arguments;
  Index batch, head, first_row;  ///< Of packed heads, it is the first.
  int first_column;
  int rank;             ///< Among the blocks that split the keys.
  int rows, columns;    ///< Those that lie inside the result.
  Index keys;           ///< No query here sees a key beyond these,
  Index first_key = 0;  ///< or before this one, which starts a tile.

  static CUPOLA_DEVICE u32 count(const Arguments<Config>& all) {
    return static_cast<u32>(all.batches) * (all.heads / kPacked) * row_tiles(all) * kParts *
           static_cast<u32>(all.split);
  }

  CUPOLA_DEVICE Work(const Arguments<Config>& all, u32 number) : arguments(all) {
    __builtin_assume(threadIdx.x < Config::kThreads);
    rank = number % static_cast<u32>(all.split);
    number /= static_cast<u32>(all.split);
    const u32 tiles = row_tiles(all);
    const u32 heads = all.heads / kPacked, block = number / (kParts > 0 ? kParts : 1);
    u32 tile = block % tiles, sequence = block / tiles;
    if constexpr (Config::kCausal || Config::kRanged) {
      // Later queries take longer. So the work is sorted by tile, within a band of heads that is
      // narrow enough to share keys through the L2 cache. The bands go up and down in turn, which
      // keeps neighbours alike, and the last ends with the shortest.
      constexpr u32 kBandBlocks = 512;
      const u32 sequences = static_cast<u32>(all.batches) * heads;
      const u32 usual = (sequences - 1) / ((sequences * tiles - 1) / kBandBlocks + 1) + 1;
      const u32 first = sequence / usual * usual, place = block - first * tiles;
      const u32 left = sequences - first, band = min(usual, left);
      tile = (left - 1) / usual % 2 == 0 ? tiles - 1 - place / band : place / band;
      sequence = first + place % band;
    }
    batch = sequence / heads;
    head = sequence % heads * kPacked;
    first_row = static_cast<Index>(tile) * Config::kQueries;
    first_column = (number - block * kParts) * Config::kColumns;
    rows = tile_size<Config::kQueries>(all.queries * kPacked, first_row);
    columns = tile_size<Config::kColumns>(Config::kWidth, first_column);
    keys = Config::kCausal ? min(all.keys, query_of(rows - 1) + 1) : all.keys;
  }

  /// This must follow the wait for the previous kernel. It leaves a tile, if there are any keys.
  CUPOLA_DEVICE void keep_to_range() {
    if constexpr (Config::kRanged) {
      const Mask<KeyRange>& ranges = arguments.ranges;
      const KeyRange range = ranges.data[batch * ranges.batch_stride + head * ranges.head_stride +
                                         quotient<Index>(first_row, Config::kQueries)];
      first_key = quotient(range.first, Config::kKeys) * Config::kKeys;
      keys = range.end;
    }
  }

  // A `row` counts from the block's first, and a key from the start of the sequence.

  CUPOLA_DEVICE Index query_of(int row) const { return quotient<Index>(first_row + row, kPacked); }
  CUPOLA_DEVICE Index head_of(int row) const {
    return head + residue<Index>(first_row + row, kPacked);
  }

  CUPOLA_DEVICE const T* query(int row) const {
    return arguments.query.at(batch, query_of(row), head_of(row));
  }
  CUPOLA_DEVICE const T* key(Index key) const { return arguments.key.at(batch, key, group()); }
  CUPOLA_DEVICE const T* value(Index key) const {
    return arguments.value.at(batch, key, group()) + first_column;
  }
  /// Where a row lies in the result, as an epilogue counts, or else among the Partials.
  struct Place {
    Index batch, row;
  };
  CUPOLA_DEVICE Place place(int row) const {
    const Index token = batch * arguments.queries + query_of(row);
    if (Config::kSplit > 1) return {token * arguments.heads + head_of(row), rank};
    if (Config::kHeadsOutside) return {batch * arguments.heads + head_of(row), query_of(row)};
    return {token, head_of(row)};
  }

  /// How many keys of the tile that starts at `key` exist.
  CUPOLA_DEVICE int keys_from(Index key) const {
    return tile_size<Config::kKeys>(arguments.keys, key);
  }

  /// How many of those the causal rule lets `row` see.
  CUPOLA_DEVICE int keys_seen(int row, Index key) const {
    if (!Config::kCausal) return keys_from(key);
    return count_before<Config::kKeys>(min(arguments.keys, query_of(row) + 1), key);
  }

  /// Whether that is all kKeys.
  CUPOLA_DEVICE bool sees_all(int row, Index key) const {
    const Index end = key + Config::kKeys;
    return (is_whole<Config::kKeys>(arguments.keys) || end <= arguments.keys) &&
           (!Config::kCausal || end <= query_of(row) + 1);
  }

  CUPOLA_DEVICE bool has_row(int row) const {
    const Index all = arguments.queries * kPacked;
    return is_whole<Config::kQueries>(all) || first_row + row < all;
  }

  /// How many keys of the tile that starts at `key` do not come after `row`.
  CUPOLA_DEVICE int keys_so_far(int row, Index key) const {
    return count_before<Config::kKeys>(query_of(row) + 1, key);
  }

  /// This must follow the wait for the previous kernel.
  template <class Real>
  CUPOLA_DEVICE Real scale() const {
    return static_cast<Real>(arguments.scale) * arguments.scales.of_scores(head);
  }

  /// The scorer for a row's runs at `column`. It must follow the wait for the previous kernel.
  CUPOLA_DEVICE auto start_scorer(int row, int column) const {
    auto scorer = arguments.scorer;
    if constexpr (kHasScorer<Config>) {
      row = min(row, rows - 1);
      scorer.batch = batch, scorer.head = head_of(row), scorer.query = query_of(row);
      scorer.column = column;
      scorer.start();
    }
    return scorer;
  }

  /// The score for the product of a query and a key. Without a bias, `bias` is 0.
  template <class Real>
  CUPOLA_DEVICE Real score(Real product, Real bias, bool is_hidden) const {
    const Real scale = this->scale<Real>(), fill = static_cast<Real>(arguments.fill);
    if (Config::kEdited) product = -0.f;
    const bool keeps_bias = Config::kBiased && Config::kReplaces != Replaces::score;
    const Real hidden = !keeps_bias ? fill : fill == 0 ? bias : fill + bias;
    if (Config::kReplaces == Replaces::nothing)
      return fma(product, scale, is_hidden ? hidden : bias);
    return is_hidden ? hidden : fma(product, scale, bias);
  }

  template <class Element>
  CUPOLA_DEVICE const Element* mask_at(const Mask<Element>& mask, int row, Index key) const {
    row = min(row, rows - 1);
    return mask.data + batch * mask.batch_stride + head_of(row) * mask.head_stride +
           query_of(row) * mask.query_stride + key * mask.key_stride;
  }

  /// A row's mask or bias from key `offset` of the tile that starts at `key`: as many elements as
  /// fill an Into. Past the last key they are zeros.
  template <class Into, class Element>
  CUPOLA_DEVICE Into load_mask(const Mask<Element>& mask, int row, Index key, int offset) const {
    const Element* start = mask_at(mask, row, key);
    if (offset >= keys_from(key)) return {};
    return *reinterpret_cast<const Into*>(start + offset * mask.key_stride);
  }

  /// The head of the keys and values.
  CUPOLA_DEVICE Index group() const {
    return static_cast<u32>(head) / static_cast<u32>(arguments.heads_per_group);
  }

 private:
  static constexpr int kPacked = Config::kPacked;
  static constexpr u32 kParts = (Config::kWidth + Config::kColumns - 1) / Config::kColumns;

  static CUPOLA_DEVICE u32 row_tiles(const Arguments<Config>& all) {
    return (all.queries * kPacked + Config::kQueries - 1) / Config::kQueries;
  }

  /// Whether an extent leaves no partial tile. For a constant one, that saves the other tests.
  template <int kSize>
  static CUPOLA_DEVICE bool is_whole(Index extent) {
    return extent > 0 && extent % kSize == 0;
  }

  template <int kSize>
  static CUPOLA_DEVICE int tile_size(Index extent, Index first) {
    return is_whole<kSize>(extent) ? kSize : count_before<kSize>(extent, first);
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
  CUPOLA_DEVICE void sum_lanes() { total = sum_of_lanes<kLanes>(total); }

  /// The score that weighs 1. A row that has seen only -inf has weights of zero.
  CUPOLA_DEVICE Real origin() const { return peak == minus_infinity() ? 0 : peak; }
  CUPOLA_DEVICE Real relative(Real score) const { return Math::exponential(score - origin()); }

  /// For a row of -inf that is 0 if it `is_safe`, and otherwise infinite, which makes NaN of it.
  CUPOLA_DEVICE Real normaliser(bool is_safe) const {
    return is_safe && total == 0 ? 0 : Math::reciprocal(total);
  }

  /// The whole steps of a score's weight, given the normaliser. A NaN has none.
  template <class Config>
  CUPOLA_DEVICE Real steps(Real score, Real normaliser) const {
    constexpr Real kInverse = 1 / Config::kWeightStep, kRounder = 0x1.8p23;
    const Real exact = relative(score) * (normaliser * kInverse);
    return fmin(fmax(exact, Real{0}), Real{Config::kTop}) + kRounder - kRounder;
  }
};

}  // namespace attention
