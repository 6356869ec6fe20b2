#pragma once

// Attention on mma.sync. To the Config of attention/softmax.cuh it adds kQueryWarps and kKeyWarps:
// the block's warps form a grid, which divides its queries one way and each tile of keys the other.
// Dividing the queries shares each key among more of them, which suits large problems. Dividing
// the keys shortens the path through a small one, at the price of a merge at the end.
//
// Atom multiplies the queries by the keys, and Mixing::Atom the weights by the values. They differ
// for eight-bit operands (see attention/quantized.cuh). With kSplitsWeights, the weights of those
// keep the precision of float32.
// With kStages over 1, that many tiles of keys and values make a ring.
//
// Every row of every operand but the mask must lie in whole, aligned chunks.

#include "attention/key_tiles.cuh"
#include "attention/partials.cuh"
#include "attention/quantized.cuh"
#include "attention/softmax.cuh"
#include "core/pdl.cuh"
#include "core/scalar.cuh"
#include "mma/epilogue.cuh"
#include "mma/tile.cuh"

namespace attention {

template <class Config, class Epilogue>
class MmaForm {
  using Atom = typename Config::Atom;
  using Mixing = typename Config::Mixing::Atom;
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kThreads = Config::kThreads, kKeyWarps = Config::kKeyWarps;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kColumns = Config::kColumns, kStep = Atom::kDepth;
  static constexpr int kPaddedDepth = (Config::kDepth + kStep - 1) / kStep * kStep;

  static constexpr bool kIntegers = !is_float<T>, kRounds = Config::kTop > 0;

  // One warp's share, and the same in accumulators.
  static constexpr int kWarpQueries = kQueries / Config::kQueryWarps, kWarpKeys = kKeys / kKeyWarps;
  static constexpr int kRowTiles = kWarpQueries / kMmaRows;
  static constexpr int kKeyTiles = kWarpKeys / kMmaColumns, kColumnTiles = kColumns / kMmaColumns;

  static_assert(kThreads == 32 * Config::kQueryWarps * kKeyWarps);
  static_assert(kQueries % (16 * Config::kQueryWarps) == 0 && kKeys % (16 * kKeyWarps) == 0);
  static_assert(kColumns % 16 == 0 && (!kRounds || (kKeyWarps == 1 && Config::kSplit == 1)));
  static_assert(Config::kDepth % kChunkElements<T> == 0);

  using Weigher = attention::Weigher<Config, kRowTiles>;
  using Stencil = typename Weigher::template Stencil<kKeyTiles>;
  using Shared = typename Config::Shared;
  using QueryTile = decltype(Shared::queries);
  using KeyTile = decltype(Shared::keys);
  using ValueTile = decltype(Shared::values);
  template <class Of>
  using Fetcher = typename Of::template Fetcher<kThreads>;
  using ValueFetcher = Choose<kIntegers, WideningFetcher<Config>, Fetcher<ValueTile>>;

  using Scores = Accumulator[kRowTiles][kKeyTiles];

 public:
  CUPOLA_DEVICE MmaForm(u32 tile, const Arguments<Config>& arguments) : work_(arguments, tile) {}

  CUPOLA_DEVICE void attend(const Epilogue& epilogue) {
    const Arguments<Config>& all = work_.arguments;
    const Fetcher<QueryTile> queries(shared_.queries, work_.query(0),
                                     Config::kPacked == 1 ? all.query.token_stride : 0);
    const Fetcher<KeyTile> keys(shared_.keys, work_.key(0), all.key.token_stride);
    const ValueFetcher values(shared_.values, work_.value(0), all.value.token_stride);

    if (Config::kAhead > 0) let_next_kernel_start();
    KeyTiles<Config>::guess_first(work_);
    wait_for_previous_kernel();
    if (Config::kAhead == 0) let_next_kernel_start();
    auto query_copies = queries.gather(
        [&](int row) { return Config::kPacked == 1 ? 0 : work_.query(row) - work_.query(0); },
        work_.rows, Config::kDepth);
    commit_copies();
    work_.keep_to_range();
    weigher_.start(work_, first_row());
    if constexpr (kRounds) {
      query_copies.land();
      query_copies = {};
      find_totals(keys);
    }
    KeyTiles<Config> tiles(work_, shared_);
    // With no keys at all this may still make one pass, over a tile of which nothing is seen.
    if (const Index first = tiles.next(); !tiles.kMayBeNone || first < work_.keys) {
      if constexpr (Config::kStages > 1) {
        sweep_through_ring(first, tiles);
      } else {
        sweep(first, tiles, query_copies, keys, values);
      }
    } else {
      wait_for_copies();
      __syncthreads();
    }
    share_sums(epilogue);
    store(epilogue);
  }

 private:
  CUPOLA_DEVICE void find_totals(const Fetcher<KeyTile>& keys) {
    KeyTiles<Config> tiles(work_, shared_);
    for (Index key; (key = tiles.next()) < work_.keys;) {
      const auto copies = fetch(keys, work_.arguments.key, key, Config::kDepth);
      const Stencil stencil(weigher_, work_, first_row(), key, first_key());
      meet(copies);
      Scores scores = {};
      multiply_keys(scores);
      __syncthreads();
      stencil.apply(scores);
      weigher_.weigh(scores, key == 0);
    }
#pragma unroll
    for (auto& row : weigher_.rows) row.sum_lanes();
  }

  CUPOLA_DEVICE auto fetch(const auto& fetcher, const Heads<const T>& from, Index key,
                           int columns) const {
    const auto copies = fetcher.fetch(key * from.token_stride, work_.keys_from(key), columns);
    commit_copies();
    return copies;
  }

  static CUPOLA_DEVICE void meet(const auto& copies) {
    copies.land();
    wait_for_copies();
    __syncthreads();
  }

  /// Keys and values have one buffer each, which is refilled while the other is in use.
  CUPOLA_DEVICE void sweep(Index key, KeyTiles<Config>& tiles,
                           const typename Fetcher<QueryTile>::Started& query_copies,
                           const Fetcher<KeyTile>& keys, const ValueFetcher& values) {
    const Arguments<Config>& all = work_.arguments;
    const auto fetch_keys = [&] { return fetch(keys, all.key, key, Config::kDepth); };
    const auto fetch_values = [&] { return fetch(values, all.value, key, work_.columns); };

    const auto first_keys = fetch_keys();
    auto value_copies = fetch_values();
    query_copies.land(), first_keys.land();
    wait_for_copies<1>();
    __syncthreads();
    while (true) {
      const Stencil stencil(weigher_, work_, first_row(), key, first_key());
      Scores scores = {};
      multiply_keys(scores);
      stencil.apply(scores);
      if constexpr (kRounds) {
        weigher_.count_steps(scores);
      } else {
        weigher_.weigh(scores, key == 0);
        weigher_.rescale(sums_);
      }
      meet(value_copies);

      key = tiles.next();
      const bool is_last = key >= work_.keys;
      typename Fetcher<KeyTile>::Started key_copies;
      if (!is_last) key_copies = fetch_keys();
      multiply_values(scores);
      meet(key_copies);

      if (is_last) break;
      value_copies = fetch_values();
    }
  }

  /// The same for few queries, whose arithmetic is too short to hide a fetch.
  CUPOLA_DEVICE void sweep_through_ring(Index first, KeyTiles<Config>& tiles) {
    constexpr int kStages = Config::kStages;
    const Arguments<Config>& all = work_.arguments;
    const auto fetch_stage = [&](int stage, Index key) {
      if (key < work_.keys) {
        Fetcher<KeyTile>(staged(shared_.keys, stage), work_.key(key), all.key.token_stride)
            .fetch(0, work_.keys_from(key), Config::kDepth);
        ValueFetcher(staged(shared_.values, stage), work_.value(key), all.value.token_stride)
            .fetch(0, work_.keys_from(key), work_.columns);
      }
      commit_copies();
    };
    Index due[kStages];
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) fetch_stage(i, due[i] = i == 0 ? first : tiles.next());
    for (int stage = 0; due[0] < work_.keys; stage = stage + 1 == kStages ? 0 : stage + 1) {
      const Stencil stencil(weigher_, work_, first_row(), due[0], first_key());
      wait_for_copies<kStages - 2>();
      __syncthreads();
      fetch_stage((stage == 0 ? kStages : stage) - 1, due[kStages - 1] = tiles.next());
      Scores scores = {};
      multiply_keys(scores, stage);
      stencil.apply(scores);
      weigher_.weigh(scores, due[0] == 0);
      weigher_.rescale(sums_);
      multiply_values(scores, stage);
#pragma unroll
      for (int i = 0; i < kStages - 1; ++i) due[i] = due[i + 1];
    }
    wait_for_copies();
    __syncthreads();
  }

  /// The later stages follow the first.
  template <class Of>
  static CUPOLA_DEVICE Of& staged(Of& tile, int stage) {
    constexpr int kBytes = sizeof(KeyTile) + sizeof(ValueTile);
    return *reinterpret_cast<Of*>(reinterpret_cast<u8*>(&tile) + stage * kBytes);
  }

  CUPOLA_DEVICE void multiply_keys(Scores& scores) const
    requires kIntegers
  {
    multiply_integers<Config, kPaddedDepth>(shared_, first_row(), first_key(), scores);
  }

  CUPOLA_DEVICE void multiply_keys(Scores& scores, int stage = 0) const
    requires(!kIntegers)
  {
#pragma unroll
    for (int d = 0; d < kPaddedDepth; d += kStep) {
      FragmentA queries[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        queries[m] = shared_.queries.load_a(first_row() + m * kMmaRows, d);
      }
#pragma unroll
      for (int n = 0; n < kKeyTiles; n += 2) {
        accumulate(scores, n, queries,
                   staged(shared_.keys, stage).load_b(first_key() + n * kMmaColumns, d));
      }
    }
  }

  CUPOLA_DEVICE void multiply_values(Scores& scores, int stage = 0) {
#pragma unroll
    for (int k = 0; k < kWarpKeys; k += Mixing::kDepth) {
      FragmentA weights[kRowTiles], rests[kRowTiles];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        Accumulator* const own = &scores[m][k / kMmaColumns];
        if constexpr (Config::kSplitsWeights) rests[m] = split_off_rest<Mixing>(own);
        weights[m] = to_fragment<Mixing>(own);
      }
#pragma unroll
      for (int n = 0; n < kColumnTiles; n += 2) {
        const FragmentPair values =
            staged(shared_.values, stage).load_b_transposed(first_key() + k, n * kMmaColumns);
        if constexpr (Config::kSplitsWeights) accumulate(sums_, n, rests, values);
        accumulate(sums_, n, weights, values);
      }
    }
  }

  /// Leaves each warp's sums in shared memory, scaled so that they add up to the result.
  CUPOLA_DEVICE void share_sums(const Epilogue& epilogue) {
#pragma unroll
    for (int r = 0; r < Weigher::kRows; ++r) {
      weigher_.rows[r].sum_lanes();
      if (kKeyWarps > 1 && fragment_column() == 0) {
        late(shared_).peaks[key_warp()][row(r)] = weigher_.rows[r].peak;
        late(shared_).totals[key_warp()][row(r)] = weigher_.rows[r].total;
      }
    }
    if (kKeyWarps > 1) __syncthreads();
#pragma unroll
    for (int r = 0; r < Weigher::kRows; ++r) {
      const typename Weigher::Row whole = whole_row(r);
      const f32 own = kKeyWarps == 1 ? 1 : whole.relative(weigher_.rows[r].peak);
      f32 factor =
          kRounds ? f32(Config::kWeightStep) : own * whole.normaliser(work_.arguments.is_safe());
      if constexpr (kIntegers)
        factor *= f32(Config::kValueScale) * work_.arguments.scales.of_result(work_.head);
      if constexpr (Config::kSplit > 1) {
        if (key_warp() == 0 && fragment_column() == 0) epilogue.keep(work_, row(r), whole);
      }
#pragma unroll
      for (int i = 0; i < 2 * kColumnTiles; i += 2) {
        store_run<2>(
            &late(shared_).sums[key_warp()][row(r)][Weigher::column(i)],
            {Weigher::element(sums_, r, i) * factor, Weigher::element(sums_, r, i + 1) * factor});
      }
    }
    __syncthreads();
  }

  /// A row's softmax over the keys of all the block's warps.
  CUPOLA_DEVICE typename Weigher::Row whole_row(int r) const {
    if constexpr (kKeyWarps == 1) {
      return weigher_.rows[r];
    } else {
      typename Weigher::Row whole;
#pragma unroll
      for (int w = 0; w < kKeyWarps; ++w) {
        whole.peak = fmax(whole.peak, late(shared_).peaks[w][row(r)]);
      }
#pragma unroll
      for (int w = 0; w < kKeyWarps; ++w) {
        whole.total +=
            whole.relative(late(shared_).peaks[w][row(r)]) * late(shared_).totals[w][row(r)];
      }
      return whole;
    }
  }

  /// Adds up the warps' sums, always in the same order.
  CUPOLA_DEVICE void store(Epilogue epilogue) const {
    constexpr int kRun = Epilogue::kWidth, kRuns = kColumns / kRun, kRowStep = kThreads / kRuns;
    static_assert(kRowStep > 0);
    const int top = threadIdx.x / kRuns, column = threadIdx.x % kRuns * kRun;
    if (top >= kRowStep || column >= work_.columns) return;
    const Index run = (work_.first_column + column) / kRun;
#pragma unroll
    for (int down = 0; down < kQueries; down += kRowStep) {
      const int row = top + down;
      if (row >= work_.rows) break;
      const auto place = work_.place(row);
      epilogue.prefetch(place.batch, place.row, run);
      epilogue.load(place.batch, place.row, run);
      Run<f32, kRun> sum = load_run<kRun>(&late(shared_).sums[0][row][column]);
#pragma unroll
      for (int w = 1; w < kKeyWarps; ++w) {
        const Run<f32, kRun> part = load_run<kRun>(&late(shared_).sums[w][row][column]);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum.at[i] += part.at[i];
      }
      epilogue.finish(place.batch, place.row, run, sum.at);
    }
  }

  /// Adds the floats a times b to column tiles n and n + 1 of c.
  template <int kTiles>
  static CUPOLA_DEVICE void accumulate(Accumulator (&c)[kRowTiles][kTiles], int n,
                                       const FragmentA (&a)[kRowTiles], const FragmentPair& b) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      Mixing::mma(&c[m][n], a[m], b.at[0]);
      Mixing::mma(&c[m][n + 1], a[m], b.at[1]);
    }
  }

  static CUPOLA_DEVICE int row(int r) { return first_row() + Weigher::row(r); }

  // This warp's place in the block.
  static CUPOLA_DEVICE int key_warp() { return threadIdx.x / 32 % kKeyWarps; }
  static CUPOLA_DEVICE int first_key() { return key_warp() * kWarpKeys; }
  static CUPOLA_DEVICE int first_row() { return threadIdx.x / 32 / kKeyWarps * kWarpQueries; }

  Work<Config> work_;
  Shared& shared_ = dynamic_shared<Shared>();
  Weigher weigher_;
  Accumulator sums_[kRowTiles][kColumnTiles] = {};
};

template <class Config, class Epilogue>
CUPOLA_DEVICE void by_mma(u32 tile, const Arguments<Config>& arguments, const Epilogue& epilogue) {
  MmaForm<Config, Epilogue>(tile, arguments).attend(epilogue);
}

}  // namespace attention
