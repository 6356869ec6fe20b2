#pragma once

// A routed product on mma.sync, or with Config::kWarpgroups on wgmma. A block multiplies some rows
// of one expert by a tile of that expert's weights, and reads both where they lie. The factors are
// printed functors, as in gemm/cp_async_loader.cuh: the input is [1, rows, depth], and the weights
// [experts, columns, depth], or with Config::kIsTransposed [experts, depth, columns].

#include "core/scalar.cuh"
#include "experts/routing.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"
#include "mma/stage.cuh"
#include "mma/tile.cuh"
#include "mma/wgmma.cuh"

namespace experts {

/// A thread's part in filling tiles. It keeps to one chunk of each of its rows.
template <class Config, int kRows, int kColumns>
struct Filler {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kChunk = kChunkElements<T>, kChunks = kColumns / kChunk;
  static constexpr int kStep = Config::kThreads / kChunks, kPasses = kRows / kStep;
  static_assert(Config::kThreads % kChunks == 0 && kRows % kStep == 0);

  static CUPOLA_DEVICE int row(int pass) { return pass * kStep + threadIdx.x / kChunks; }

  static CUPOLA_DEVICE T* place(Tile<typename Config::Atom, kRows, kColumns>& tile, int row,
                                int chunk) {
    return &tile.at[row][chunk * kChunk];
  }
  static CUPOLA_DEVICE T* place(Stage<kRows>& stage, int row, int chunk) {
    return reinterpret_cast<T*>(&stage) + place_in_stage(row, chunk) / sizeof(T);
  }

  /// Starts on the chunks from `first_chunk` on of the factor's row source(pass). Past `chunks`,
  /// and for a negative row, there are zeros.
  template <class Room, class Factor, class Source>
  static CUPOLA_DEVICE void fill(Room& tile, const Factor& factor, Index batch, Source source,
                                 Index first_chunk, Index chunks) {
    const int column = threadIdx.x % kChunks;
    const Index chunk = first_chunk + column;
    Copies<kPasses> copies;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      T* const to = place(tile, row(pass), column);
      const Index from = source(pass);
      const bool is_inside = from >= 0 & chunk < chunks;
      if constexpr (Factor::kInMemory) {
        const Located found = factor.locate(batch, from, chunk);
        copies.start(pass, shared_address(to), found.address, is_inside & found.is_inside);
      } else {
        Wide<T> values[kChunk];
        factor.compute(batch, is_inside ? from : 0, is_inside ? chunk : 0, values);
#pragma unroll
        for (Wide<T>& value : values) value = is_inside ? value : 0;
        store_run<kChunk>(to, values);
      }
    }
    copies.land();
  }
};

/// A warp's share of a block's sums.
template <class Config>
class Sums {
  using Atom = typename Config::Atom;
  using Index = typename Config::Index;
  static constexpr int kRows = Config::kRows / Config::kWarpsDown;
  static constexpr int kColumns = Config::kColumns / Config::kWarpsAcross;

 public:
  /// A warp with none of the block's `count` rows does nothing.
  template <class Left, class Right>
  CUPOLA_DEVICE void add(const Left& left, const Right& right, int count) {
    if (top() >= count) return;
#pragma unroll
    for (int k = 0; k < Config::kStep; k += Atom::kDepth) {
      FragmentPair b[kColumns / 16];
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        if constexpr (Config::kIsTransposed) {
          b[j] = right.load_b_transposed(k, side() + 16 * j);
        } else {
          b[j] = right.load_b(side() + 16 * j, k);
        }
      }
#pragma unroll
      for (int i = 0; i < kRows / kMmaRows; ++i) {
        const FragmentA a = left.load_a(top() + i * kMmaRows, k);
#pragma unroll
        for (int j = 0; j < kColumns / kMmaColumns; ++j)
          Atom::mma(&at_[i][j], a, b[j / 2].at[j % 2]);
      }
    }
  }

  /// The same by wgmma, with `meanwhile` called while that runs.
  template <class Function>
  CUPOLA_DEVICE void add(const Stage<Config::kRows>& left, const Stage<Config::kColumns>& right,
                         Function meanwhile) {
    const u32 first_row = uniform_number<kWarpgroupThreads>() * kWarpgroupRows;
    const u64 a = describe_matrix<128>(shared_address(&left.at[first_row]));
    const u64 b = describe_matrix<128>(shared_address(&right));
    start_wgmmas(at_[0], [&] {
      CUPOLA_UNROLL for (int chunk = 0; chunk < kStepChunks; chunk += 2)
          Config::wgmma(at_[0], a + chunk, b + chunk);
    });
    meanwhile();
    wait_for_wgmmas<0>(at_[0]);
  }

  /// To the `count` rows that are `listed`. With `is_faulty`, they are NaN.
  template <class Epilogue>
  CUPOLA_DEVICE void store(const Epilogue& epilogue, const i64* listed, int count,
                           Index first_column, bool is_faulty) const {
    constexpr int kWidth = Epilogue::kWidth, kRuns = 2 * kColumns / kMmaColumns / kWidth;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const int place = top() + 8 * i + fragment_row();
      if (place >= count) return;
      const Index row = listed[place];
      EpilogueRun<Index, Epilogue> runs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int j = run * kWidth;
        const Index column =
            first_column + side() + j / 2 * kMmaColumns + fragment_column() + j % 2;
        runs[run].load(epilogue, {0, row, column / kWidth, column < Config::kWidth});
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        f32 sums[kWidth];
#pragma unroll
        for (int lane = 0; lane < kWidth; ++lane) {
          const int j = run * kWidth + lane;
          sums[lane] = is_faulty ? not_a_number() : at_[i / 2][j / 2].at[i % 2][j % 2];
        }
        runs[run].finish(sums);
      }
    }
  }

 private:
  static CUPOLA_DEVICE int top() { return threadIdx.x / 32 / Config::kWarpsAcross * kRows; }
  static CUPOLA_DEVICE int side() { return threadIdx.x / 32 % Config::kWarpsAcross * kColumns; }

  Accumulator at_[kRows / kMmaRows][kColumns / kMmaColumns] = {};
};

/// The work of one `tile`. There may be more of those than the shares need.
template <class Config, class Ids, class Weights, class Input, class Epilogue>
CUPOLA_DEVICE void multiply(u32 tile, const Routing<Config, Ids>& routing, const Weights& weights,
                            const Input& input, const Epilogue& epilogue, i32* fault,
                            Trigger trigger) {
  using Index = typename Config::Index;
  constexpr int kChunk = kChunkElements<typename Config::Element>;
  constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kStep = Config::kStep;
  constexpr int kStages = Config::kStages, kSteps = (Config::kDepth + kStep - 1) / kStep;
  constexpr Index kChunks = (Config::kDepth + kChunk - 1) / kChunk;
  auto& shared = dynamic_shared<typename Config::Shared>();

  wait_for_previous_kernel();
  trigger.reach(Trigger::kAfterWait);
  const u32 shares = routing.shares();
  if (tile >= shares * kSlicesOf<Config>) return;
  const auto [slice, number] = cell_of<Config>(tile, shares);
  const Index first_column = Index(slice) * kColumns;
  const Share share = routing.take(number, shared.listed);
  if (share.count == 0) return;
  __syncthreads();
  const Index expert = share.expert;
  const int count = share.count;

  using Left = Filler<Config, kRows, kStep>;
  Index rows[Left::kPasses];
#pragma unroll
  for (int pass = 0; pass < Left::kPasses; ++pass)
    rows[pass] = Left::row(pass) < count ? shared.listed[Left::row(pass)] : -1;

  const auto start = [&](Index step, int stage) {
    if (step < kSteps) {
      const Index first_chunk = step * (kStep / kChunk);
      const auto upto = [](Index row, Index end) { return row < end ? row : -1; };
      if constexpr (Config::kIsTransposed) {
        using Right = Filler<Config, kStep, kColumns>;
        const auto row = [&](int pass) {
          return upto(step * kStep + Right::row(pass), Config::kDepth);
        };
        Right::fill(shared.right[stage], weights, expert, row, first_column / kChunk,
                    Config::kWidth / kChunk);
      } else {
        using Right = Filler<Config, kColumns, kStep>;
        const auto row = [&](int pass) {
          return upto(first_column + Right::row(pass), Config::kWidth);
        };
        Right::fill(shared.right[stage], weights, expert, row, first_chunk, kChunks);
      }
      const auto row = [&](int pass) { return rows[pass]; };
      Left::fill(shared.left[stage], input, 0, row, first_chunk, kChunks);
    }
    commit_copies();
  };

  Sums<Config> sums;
  const bool is_faulty = expert == Config::kExperts;
  if (is_faulty) {
    *fault = 1;
  } else {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) start(stage, stage);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      wait_for_copies<kStages - 2>();
      if constexpr (Config::kWarpgroups) fence_async_proxy();
      __syncthreads();
      const auto fetch = [&] {
        start(step + kStages - 1, u32(step + kStages - 1) % kStages);
        if (step == max(kSteps - kStages, 0)) trigger.reach(Trigger::kAfterLoad);
      };
      const u32 stage = u32(step) % kStages;
      if constexpr (Config::kWarpgroups) {
        sums.add(shared.left[stage], shared.right[stage], fetch);
      } else {
        fetch();
        sums.add(shared.left[stage], shared.right[stage], count);
      }
    }
  }
  trigger.reach(Trigger::kAfterMath);
  sums.store(epilogue, shared.listed, count, first_column, is_faulty);
}

}  // namespace experts
