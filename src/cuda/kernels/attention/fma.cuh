#pragma once

// Attention by plain multiply-adds, for any float type, head size, alignment and GPU. To the Config
// of attention/common.cuh it adds kDepthStep: how much of the queries' and keys' depth is held at a
// time.
//
// A team of 16 lanes shares some of the block's queries. Its lanes divide the keys to find the
// weights, exchange those through shared memory, and then divide the columns to apply them.

#include "attention/key_tiles.cuh"
#include "attention/partials.cuh"
#include "core/copy.cuh"
#include "core/pdl.cuh"

namespace attention {

template <class Config>
class FmaForm {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  using Real = Wide<T>;
  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kColumns = Config::kColumns, kDepthStep = Config::kDepthStep;
  static constexpr int kLanes = 16, kTeams = Config::kThreads / kLanes;
  static constexpr int kChunk = kChunkElements<Real>;
  static constexpr bool kQueriesStay = Config::kDepth <= kDepthStep, kRounds = Config::kTop > 0;

  // One lane's share. Its columns come in adjacent pairs.
  static constexpr int kLaneRows = kQueries / kTeams, kLaneKeys = kKeys / kLanes;
  static constexpr int kLanePairs = kColumns / (2 * kLanes);

  static_assert(kQueries % kTeams == 0 && kKeys % kLanes == 0 && kColumns % (2 * kLanes) == 0);
  static_assert(kDepthStep % (2 * kChunk) == 0);

  struct Math {
    static CUPOLA_DEVICE Real exponential(Real x) { return exp(x); }
    static CUPOLA_DEVICE Real reciprocal(Real x) { return 1 / x; }
  };

  using Shared = typename Config::Shared;
  using Scores = Real[kLaneRows][kLaneKeys];

 public:
  CUPOLA_DEVICE FmaForm(u32 tile, const Arguments<Config>& arguments) : work_(arguments, tile) {}

  /// The epilogue takes runs of one or two columns, unless it is Partials.
  template <class Epilogue>
  CUPOLA_DEVICE void attend(const Epilogue& epilogue) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    work_.keep_to_range();
    if constexpr (kRounds) {
      sweep<true>();
#pragma unroll
      for (auto& row : softmax_) row.sum_lanes();
    }
    sweep<false>();
    store(epilogue);
  }

 private:
  template <bool kTotalsOnly>
  CUPOLA_DEVICE void sweep() {
    const Arguments<Config>& arguments = work_.arguments;
    KeyTiles<Config> tiles(work_, shared_);
    const auto load_queries = [&](int d) {
      load<kDepthStep>(
          shared_.queries, [&](int i) { return work_.query(i) + d; }, work_.rows,
          Config::kDepth - d);
    };
    if constexpr (kQueriesStay) load_queries(0);
    for (Index key; (key = tiles.next()) < work_.keys;) {
      const int keys = work_.keys_from(key);
      const auto key_at = [&](int i) { return work_.key(key) + i * arguments.key.token_stride; };
      const auto value_at = [&](int i) {
        return work_.value(key) + i * arguments.value.token_stride;
      };
      Scores scores = {};
#pragma unroll 1
      for (int d = 0; d < Config::kDepth; d += kDepthStep) {
        if constexpr (!kQueriesStay) load_queries(d);
        load<kDepthStep>(
            shared_.keys, [&](int i) { return key_at(i) + d; }, keys, Config::kDepth - d);
        __syncthreads();
        multiply_keys(scores);
        __syncthreads();
      }
      if constexpr (!kTotalsOnly)
        load<kColumns>(late(shared_).values, value_at, keys, work_.columns);
      weigh<kRounds && !kTotalsOnly>(scores, key);
      __syncthreads();
      if constexpr (!kTotalsOnly) multiply_values();
      __syncthreads();
    }
  }

  /// Fills kWidth columns of `to` with a matrix of `rows` by `columns`, and zeros around it.
  template <int kWidth, int kRows, int kPitch, class RowAt>
  static CUPOLA_DEVICE void load(Real (&to)[kRows][kPitch], RowAt row_at, int rows, int columns) {
#pragma unroll 4
    for (int i = 0; i < kRows; i += kTeams) {
#pragma unroll
      for (int j = 0; j < kWidth; j += kLanes) {
        const int row = i + team(), column = j + lane();
        T element{};
        if (row < rows && column < min(columns, kWidth)) element = row_at(row)[column];
        if (column < kWidth) to[row][column] = widen(element);
      }
    }
  }

  CUPOLA_DEVICE void multiply_keys(Scores& scores) const {
#pragma unroll 2
    for (int d = 0; d < kDepthStep; d += kChunk) {
      Run<Real, kChunk> keys[kLaneKeys];
#pragma unroll
      for (int k = 0; k < kLaneKeys; ++k) {
        keys[k] = load_run<kChunk>(&shared_.keys[key_offset(k)][d]);
      }
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const Run<Real, kChunk> query = load_run<kChunk>(&shared_.queries[row(r)][d]);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
#pragma unroll
          for (int k = 0; k < kLaneKeys; ++k) scores[r][k] += query.at[i] * keys[k].at[i];
        }
      }
    }
  }

  /// Leaves the tile's weights in shared memory, and brings the sums so far to the same scale.
  template <bool kInSteps>
  CUPOLA_DEVICE void weigh(Scores& scores, Index key) {
    using Bias = typename Config::Bias;
    const Arguments<Config>& arguments = work_.arguments;
    Real biases[kLaneKeys] = {};
    bool is_hidden[kLaneKeys] = {};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int seen = work_.keys_seen(row(r), key);
      Real largest = minus_infinity();
      auto scorer = work_.start_scorer(row(r), lane());
      if constexpr (kHasScorer<Config>) scorer.strip = quotient<Index>(key, kKeys), scorer.load();
#pragma unroll
      for (int k = 0; k < kLaneKeys; ++k) {
        const int offset = key_offset(k);
        if constexpr (kHasScorer<Config>) {
          scorer.finish(k, &scores[r][k], &biases[k]);
        } else if (Config::kBiased && (r == 0 || Config::kBiasVaries)) {
          biases[k] =
              to_bias<Real>(work_.template load_mask<Bias>(arguments.bias, row(r), key, offset));
        }
        if (Config::kMasked && (r == 0 || Config::kMaskVaries)) {
          is_hidden[k] = !work_.template load_mask<bool>(arguments.mask, row(r), key, offset);
        }
        if (Config::kHidesFuture) is_hidden[k] = offset >= work_.keys_so_far(row(r), key);
        scores[r][k] =
            offset < seen ? work_.score(scores[r][k], biases[k], is_hidden[k]) : minus_infinity();
        largest = fmax(largest, scores[r][k]);
      }
      if constexpr (kInSteps) {
        const Real normaliser = softmax_[r].normaliser(true);
#pragma unroll
        for (int k = 0; k < kLaneKeys; ++k) {
          shared_.weights[row(r)][key_offset(k)] =
              softmax_[r].template steps<Config>(scores[r][k], normaliser);
        }
        continue;
      }
      const Real factor = softmax_[r].raise_peak(largest);
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) sums_[r][i] *= factor;
#pragma unroll
      for (int k = 0; k < kLaneKeys; ++k) {
        shared_.weights[row(r)][key_offset(k)] = softmax_[r].weigh(scores[r][k]);
      }
    }
  }

  CUPOLA_DEVICE void multiply_values() {
#pragma unroll 2
    for (int first = 0; first < kKeys; first += kChunk) {
      Run<Real, kChunk> weights[kLaneRows];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        weights[r] = load_run<kChunk>(&shared_.weights[row(r)][first]);
      }
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
#pragma unroll
        for (int i = 0; i < 2 * kLanePairs; i += 2) {
          const Run<Real, 2> pair = load_run<2>(&late(shared_).values[first + k][column(i)]);
#pragma unroll
          for (int r = 0; r < kLaneRows; ++r) {
            sums_[r][i] += weights[r].at[k] * pair.at[0];
            sums_[r][i + 1] += weights[r].at[k] * pair.at[1];
          }
        }
      }
    }
  }

  template <class Epilogue>
  CUPOLA_DEVICE void store(Epilogue epilogue) {
    constexpr int kRun = Epilogue::kWidth < 2 ? 1 : 2;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      softmax_[r].sum_lanes();
      const Real factor =
          kRounds ? Real(Config::kWeightStep) : softmax_[r].normaliser(work_.arguments.is_safe());
      const auto [outer, inner] = work_.place(row(r));
      if constexpr (Config::kSplit > 1) {
        if (lane() == 0) epilogue.keep(work_, row(r), softmax_[r]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; i += kRun) {
        if (row(r) >= work_.rows || column(i) >= work_.columns) continue;
        const Real sums[2] = {sums_[r][i] * factor, sums_[r][i + kRun - 1] * factor};
        const int run = (work_.first_column + column(i)) / kRun;
        if constexpr (Config::kSplit > 1) {
          store_run(epilogue.part(outer, inner) + run * kRun, sums);
        } else {
          epilogue.prefetch(outer, inner, run);
          epilogue.load(outer, inner, run);
          epilogue.finish(outer, inner, run, sums);
        }
      }
    }
  }

  static CUPOLA_DEVICE int team() { return threadIdx.x / kLanes; }
  static CUPOLA_DEVICE int lane() { return threadIdx.x % kLanes; }

  // Where this lane's rows, keys and columns lie in the block's.
  static CUPOLA_DEVICE int row(int r) { return r * kTeams + team(); }
  static CUPOLA_DEVICE int key_offset(int k) { return k * kLanes + lane(); }
  static CUPOLA_DEVICE int column(int i) { return (i / 2 * kLanes + lane()) * 2 + i % 2; }

  Work<Config> work_;
  Shared& shared_ = dynamic_shared<Shared>();
  Softmax<Real, kLanes, Math> softmax_[kLaneRows];
  Real sums_[kLaneRows][2 * kLanePairs] = {};
};

template <class Config, class Epilogue>
CUPOLA_DEVICE void by_fma(u32 tile, const Arguments<Config>& arguments, const Epilogue& epilogue) {
  FmaForm<Config>(tile, arguments).attend(epilogue);
}

}  // namespace attention
