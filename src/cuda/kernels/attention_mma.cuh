#pragma once

// Attention on tensor cores. To the Config of attention.cuh it adds kQueryWarps and kKeyWarps: the
// block's warps form a grid, which divides its queries one way and each tile of keys the other.
// Dividing the queries shares each key among more of them, which suits large problems. Dividing
// the keys shortens the path through a small one, at the price of a merge at the end.
//
// Every row of every operand but the mask must be made of whole, aligned chunks.

#include "approximate.cuh"
#include "attention.cuh"
#include "overlap.cuh"
#include "tile.cuh"

namespace attention {

template <class Config>
class MmaForm {
 public:
  static CUPOLA_DEVICE void run(const Arguments<Config>& arguments) { MmaForm(arguments).attend(); }

 private:
  using T = typename Config::Element;
  static constexpr int kThreads = Config::kThreads, kKeyWarps = Config::kKeyWarps;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kColumns = Config::kColumns, kStep = kMmaDepth<T>;
  static constexpr int kPaddedDepth = (Config::kDepth + kStep - 1) / kStep * kStep;

  // One warp's share, and the same in accumulators.
  static constexpr int kWarpQueries = kQueries / Config::kQueryWarps, kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kRowTiles = kWarpQueries / kMmaRows;
  static constexpr int kKeyTiles = kWarpKeys / kMmaColumns, kColumnTiles = kColumns / kMmaColumns;
  /// A lane's row r is at[r % 2] in the accumulators of row tile r / 2.
  static constexpr int kLaneRows = 2 * kRowTiles;

  static_assert(kThreads == 32 * Config::kQueryWarps * kKeyWarps);
  static_assert(kQueries % (16 * Config::kQueryWarps) == 0 && kKeys % (16 * kKeyWarps) == 0);
  static_assert(kColumns % 16 == 0);
  static_assert(Config::kDepth % kChunkElements<T> == 0 && Config::kWidth % kChunkElements<T> == 0);

  /// Scores are kept in base 2, which saves a product for each. A mask of floats rules that out,
  /// as its lowest value would overflow.
  static constexpr bool kIsBase2 = !is_float<typename Config::Mask>;
  static constexpr f64 kLog2E = 1.4426950408889634;
  struct Math {
    static CUPOLA_DEVICE f32 exponential(f32 x) {
      return approximate_exp2(kIsBase2 ? x : x * f32{kLog2E});
    }
    static CUPOLA_DEVICE f32 reciprocal(f32 x) { return approximate_reciprocal(x); }
  };
  using RowSoftmax = Softmax<f32, 4, Math>;

  using QueryTile = Tile<T, kQueries, kPaddedDepth>;
  using KeyTile = Tile<T, kKeys, kPaddedDepth>;
  using ValueTile = Tile<T, kKeys, kColumns>;
  template <class Of>
  using Fetcher = typename Of::template Fetcher<kThreads>;

  union Shared {
    struct {
      QueryTile queries;
      KeyTile keys;
      ValueTile values;
    } in;
    struct {
      f32 sums[kKeyWarps][kQueries][kColumns + 8];  // Padded against bank conflicts.
      f32 peaks[kKeyWarps][kQueries], totals[kKeyWarps][kQueries];
    } out;
  };

  using Scores = Accumulator[kRowTiles][kKeyTiles];

  CUPOLA_DEVICE explicit MmaForm(const Arguments<Config>& arguments) : work_(arguments) {}

  /// Keys and values have one buffer each, which is refilled while the other is in use.
  CUPOLA_DEVICE void attend() {
    const i64 query_stride = work_.arguments.query.token_stride;
    const Fetcher<QueryTile> queries(shared_.in.queries, work_.query(), query_stride);
    const i64 key_stride = work_.arguments.key.token_stride;
    const Fetcher<KeyTile> keys(shared_.in.keys, work_.key(0), key_stride);
    const i64 value_stride = work_.arguments.value.token_stride;
    const Fetcher<ValueTile> values(shared_.in.values, work_.value(0), value_stride);
    const auto fetch_keys = [&](i64 key) {
      keys.fetch(key * key_stride, work_.keys_from(key), Config::kDepth);
      commit_copies();
    };
    const auto fetch_values = [&](i64 key) {
      values.fetch(key * value_stride, work_.keys_from(key), work_.columns);
      commit_copies();
    };

    wait_for_previous_kernel();
    let_next_kernel_start();
    queries.fetch(0, work_.queries, Config::kDepth);
    fetch_keys(0);
    fetch_values(0);
    wait_for_copies<1>();
    __syncthreads();

    // With no keys at all this still makes one pass, over a tile of which nothing is seen.
    for (i64 key = 0;; key += kKeys) {
      const bool is_last = key + kKeys >= work_.keys;
      Scores scores = {};
      multiply_keys(scores);
      scale_and_mask(scores, key);
      weigh(scores);
      wait_for_copies();
      __syncthreads();

      if (!is_last) fetch_keys(key + kKeys);
      multiply_values(scores);
      wait_for_copies();
      __syncthreads();

      if (is_last) break;
      fetch_values(key + kKeys);
    }
    share_sums();
    store_result();
  }

  CUPOLA_DEVICE void multiply_keys(Scores& scores) const {
#pragma unroll
    for (int d = 0; d < kPaddedDepth; d += kStep) {
      FragmentA queries[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        queries[m] = shared_.in.queries.load_a(first_row() + m * kMmaRows, d);
      }
#pragma unroll
      for (int n = 0; n < kKeyTiles; n += 2) {
        accumulate(scores, n, queries, shared_.in.keys.load_b(first_key() + n * kMmaColumns, d));
      }
    }
  }

  CUPOLA_DEVICE void scale_and_mask(Scores& scores, i64 key) const {
    const f32 scale = static_cast<f32>(work_.arguments.scale * (kIsBase2 ? kLog2E : 1));
    const int first = first_key() + fragment_column();
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      f32 bias;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        if (r == 0 || work_.bias_varies_by_row()) {
          bias = work_.template bias<f32>(row(r), key, first + column(i));
        }
        element(scores, r, i) = fma(element(scores, r, i), scale, bias);
      }
    }
    if (work_.keys_seen(0, key) == kKeys) return;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int seen = work_.keys_seen(row(r), key) - first;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        if (column(i) >= seen) element(scores, r, i) = minus_infinity();
      }
    }
  }

  /// Turns scores into weights, and brings the sums so far to the same scale.
  CUPOLA_DEVICE void weigh(Scores& scores) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      f32 largest = element(scores, r, 0);
#pragma unroll
      for (int i = 1; i < 2 * kKeyTiles; ++i) largest = fmax(largest, element(scores, r, i));
      const f32 factor = softmax_[r].raise_peak(largest);
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; ++i) element(sums_, r, i) *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        element(scores, r, i) = softmax_[r].weigh(element(scores, r, i));
      }
    }
  }

  CUPOLA_DEVICE void multiply_values(const Scores& scores) {
#pragma unroll
    for (int k = 0; k < kWarpKeys; k += kStep) {
      FragmentA weights[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) weights[m] = to_fragment<T>(&scores[m][k / kMmaColumns]);
#pragma unroll
      for (int n = 0; n < kColumnTiles; n += 2) {
        accumulate(sums_, n, weights,
                   shared_.in.values.load_b_transposed(first_key() + k, n * kMmaColumns));
      }
    }
  }

  /// Leaves each warp's sums in shared memory, scaled so that they add up to the result.
  CUPOLA_DEVICE void share_sums() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      softmax_[r].sum_lanes();
      if (kKeyWarps > 1 && fragment_column() == 0) {
        shared_.out.peaks[key_warp()][row(r)] = softmax_[r].peak;
        shared_.out.totals[key_warp()][row(r)] = softmax_[r].total;
      }
    }
    if (kKeyWarps > 1) __syncthreads();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const f32 factor = final_factor(r);
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; i += 2) {
        store_run<2>(&shared_.out.sums[key_warp()][row(r)][fragment_column() + column(i)],
                     {element(sums_, r, i) * factor, element(sums_, r, i + 1) * factor});
      }
    }
    __syncthreads();
  }

  CUPOLA_DEVICE f32 final_factor(int r) const {
    if constexpr (kKeyWarps == 1) {
      return softmax_[r].normaliser();
    } else {
      RowSoftmax whole;
#pragma unroll
      for (int w = 0; w < kKeyWarps; ++w) {
        whole.peak = fmax(whole.peak, shared_.out.peaks[w][row(r)]);
      }
#pragma unroll
      for (int w = 0; w < kKeyWarps; ++w) {
        whole.total += whole.relative(shared_.out.peaks[w][row(r)]) * shared_.out.totals[w][row(r)];
      }
      return whole.relative(softmax_[r].peak) * whole.normaliser();
    }
  }

  /// Adds up the warps' sums, always in the same order.
  CUPOLA_DEVICE void store_result() const {
    constexpr int kRun = 4, kRuns = kColumns / kRun, kRowStep = kThreads / kRuns;
    static_assert(kRowStep > 0);
    const int top = threadIdx.x / kRuns, column = threadIdx.x % kRuns * kRun;
    if (top >= kRowStep || column >= work_.columns) return;
    T* const result = work_.result(top) + column;
#pragma unroll
    for (int down = 0; down < kQueries; down += kRowStep) {
      const int row = top + down;
      if (row >= work_.queries) break;
      Run<f32, kRun> sum = load_run<kRun>(&shared_.out.sums[0][row][column]);
#pragma unroll
      for (int w = 1; w < kKeyWarps; ++w) {
        const Run<f32, kRun> part = load_run<kRun>(&shared_.out.sums[w][row][column]);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum.at[i] += part.at[i];
      }
      store_run<kRun>(result + down * work_.arguments.result.token_stride, sum.at);
    }
  }

  /// Adds a times b to column tiles n and n + 1 of c.
  template <int kTiles>
  static CUPOLA_DEVICE void accumulate(Accumulator (&c)[kRowTiles][kTiles], int n,
                                       const FragmentA (&a)[kRowTiles], const FragmentPair& b) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      mma<T>(c[m][n], a[m], b.at[0]);
      mma<T>(c[m][n + 1], a[m], b.at[1]);
    }
  }

  /// Element i of this lane's row r. It lies in row(r), and column(i) past fragment_column().
  template <int kTiles>
  static CUPOLA_DEVICE f32& element(Accumulator (&c)[kRowTiles][kTiles], int r, int i) {
    return c[r / 2][i / 2].at[r % 2][i % 2];
  }
  static CUPOLA_DEVICE int row(int r) { return first_row() + fragment_row() + 8 * r; }
  static CUPOLA_DEVICE int column(int i) { return i / 2 * kMmaColumns + i % 2; }

  // This warp's place in the block.
  static CUPOLA_DEVICE int key_warp() { return threadIdx.x / 32 % kKeyWarps; }
  static CUPOLA_DEVICE int first_key() { return key_warp() * kWarpKeys; }
  static CUPOLA_DEVICE int first_row() { return threadIdx.x / 32 / kKeyWarps * kWarpQueries; }

  const Work<Config> work_;
  Shared& shared_ = dynamic_shared<Shared, Config::kSharedBytes>();
  RowSoftmax softmax_[kLaneRows];
  Accumulator sums_[kRowTiles][kColumnTiles] = {};
};

}  // namespace attention
