#pragma once

// Matmul and convolution on tensor cores: for each batch,
//
//   epilogue(row, column, sum over k of left(row, k) * right(column, k)).
//
// The factors and the epilogue are printed from the region, so a convolution is only a left factor
// whose rows are windows. A block takes a tile of the result, and with kSplit > 1 a share of the
// depth. It streams the factors through a ring of stages; weights start to arrive while the
// previous kernel still runs. The partial sums then meet in the shared memory of the block that
// owns their row, which adds them in a fixed order and runs the epilogue on runs of columns.

#include "cluster.cuh"
#include "overlap.cuh"
#include "product_math.cuh"
#include "scalar.cuh"

namespace product {

template <class Index>
struct Sizes {
  Index rows, columns, chunks;
};

/// The epilogue is a functor with kWidth, the columns in a run; load(batch, row, run), which does
/// all that does not need the sums; and finish(batch, row, run, sums).
template <class Config, class Math, class Left, class Right, class Epilogue>
class Block {
  using Index = typename Config::Index;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kSplit = Config::kSplit, kStages = Config::kStages, kAhead = Config::kAhead;
  static constexpr int kBurst = Config::kBurst;
  static_assert(kBurst <= kAhead && kStages % kBurst == 0);

  static constexpr int kParts = kSplit * Config::kDepthCrews, kOwnedRows = kRows / kSplit;
  static constexpr int kPitch = kColumns | 16;  // Two rows of four lanes then fill the banks.
  static constexpr int kWidth = Epilogue::kWidth, kRunsInRow = kColumns / kWidth;
  static constexpr int kRuns = kOwnedRows * kRunsInRow;
  static constexpr int kRunsEach = (kRuns + Config::kThreads - 1) / Config::kThreads;
  /// How many runs a thread has loads in flight for. If that is all, they go before the product.
  static constexpr int kAtOnce = kRunsEach <= 2 ? kRunsEach : 4;
  static constexpr bool kLoadsEarly = kRunsEach <= 2;

  struct Ring {
    Stage<kRows> left[kStages];
    Stage<kColumns> right[kStages];
  };
  struct alignas(16) Parts {
    f32 at[kParts][kOwnedRows][kPitch];
  };
  /// Alone, a block can reuse its ring. In a cluster the sums arrive while it is still in use.
  union Alone {
    Ring ring;
    Parts parts;
  };
  struct InCluster {
    Ring ring;
    Parts parts;
    Mailbox mailbox;
  };
  using Shared = Choose<kSplit == 1, Alone, InCluster>;

 public:
  CUPOLA_DEVICE explicit Block(Sizes<Index> sizes)
      : sizes_(sizes),
        shared_(dynamic_shared<Shared, Config::kSharedBytes>()),
        rank_(blockIdx.x % kSplit) {
    const u32 across = tiles(sizes.columns, kColumns), down = tiles(sizes.rows, kRows);
    const u32 tile = blockIdx.x / kSplit;
    column_ = Index(tile % across) * kColumns;
    row_ = Index(tile / across % down) * kRows;
    batch_ = tile / across / down;
  }

  CUPOLA_DEVICE void run(const Left& left, const Right& right, const Epilogue& epilogue) {
    const Index steps = tiles(sizes_.chunks, kStepChunks * kSplit);
    const Index first_chunk = rank_ * steps * kStepChunks;
    const Filler<Config, Left, kRows, false> lefts(left, batch_, row_, sizes_.rows, first_chunk,
                                                   sizes_.chunks);
    const Filler<Config, Right, kColumns, true> rights(right, batch_, column_, sizes_.columns,
                                                       first_chunk, sizes_.chunks);
    Ring& ring = shared_.ring;
    constexpr int kPrefetched = Right::kIsWeight ? kStages : 0;
    const auto fetch = [&](Index step) {
      if (step < steps) {
        const u32 stage = u32(step) % kStages;
        if (step >= kPrefetched) rights.fill(ring.right[stage], step);
        lefts.fill(ring.left[stage], step);
      }
      commit_copies();
    };

    // This part overlaps the previous kernel.
    if constexpr (kSplit > 1) {
      if (threadIdx.x == 0) shared_.mailbox.expect(kParts * kOwnedRows * kColumns * sizeof(f32));
      arrive_in_cluster();
    }
#pragma unroll 1
    for (int step = 0; step < kPrefetched && step < steps; ++step)
      rights.fill(ring.right[step], step);
    Math math;
    lefts.prepare();
    if constexpr (kSplit > 1) wait_for_cluster();
    wait_for_previous_kernel();
    let_next_kernel_start();

#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step);
    Epilogue runs[kAtOnce];
    if constexpr (kLoadsEarly) load(runs, epilogue, 0);
#pragma unroll 1
    for (Index first = 0; first < steps; first += kBurst) {
      wait_for_copies<kAhead - kBurst>();
      math.publish_stage();
      __syncthreads();
      // A stage that is fetched into was last read kLag + 1 steps ago, or never.
      const auto fetch_more = [&] {
#pragma unroll
        for (int i = 0; i < kBurst; ++i) fetch(first + kAhead + i);
      };
      const u32 stage = u32(first) % kStages;
      if constexpr (Math::kLag == 0) fetch_more();
      math.template multiply<kBurst>(&ring.left[stage], &ring.right[stage]);
      if constexpr (Math::kLag > 0) fetch_more();
    }
    math.finish();

    hand_over(math);
#pragma unroll 1
    for (int first = 0; first < kRunsEach; first += kAtOnce) {
      if constexpr (!kLoadsEarly) load(runs, epilogue, first);
      for_runs(first, [&](int i, int row, int run) { finish(runs[i], row, run); });
    }
  }

 private:
  static CUPOLA_DEVICE Index tiles(Index size, int tile) {
    return quotient<Index>(size + tile - 1, tile);
  }

  /// Puts each partial sum where the owner of its row will look for it, and waits for this block's.
  CUPOLA_DEVICE void hand_over(const Math& math) {
    if constexpr (kSplit == 1) __syncthreads();
    const int part = rank_ * Config::kDepthCrews + math.crew.depth;
#pragma unroll
    for (int i = 0; i < 2 * Math::kDown; ++i) {
      const u32 row = math.first_row() + 8 * i + fragment_row();
      f32* to = &shared_.parts.at[part][row % kOwnedRows][math.crew.column + 2 * fragment_column()];
#pragma unroll
      for (int j = 0; j < Math::kAcross; j += 2) {
        const f32(&low)[2] = math.sums[i / 2][j].at[i % 2],
              (&high)[2] = math.sums[i / 2][j + 1].at[i % 2];
        const f32 four[4] = {low[0], low[1], high[0], high[1]};
        if constexpr (kSplit == 1) {
          store_run(to + 8 * j, four);
        } else {
          shared_.mailbox.send(row / kOwnedRows, shared_address(to + 8 * j), four);
        }
      }
    }
    if constexpr (kSplit == 1) {
      __syncthreads();
    } else {
      shared_.mailbox.wait();  // No block exits before what is sent to it has arrived.
    }
  }

  CUPOLA_DEVICE Index result_row(int row) const { return row_ + rank_ * kOwnedRows + row; }
  CUPOLA_DEVICE Index result_run(int run) const { return quotient<Index>(column_, kWidth) + run; }

  /// Calls f(i, row, run) for those of this thread's next kAtOnce runs that lie in the result.
  template <class Function>
  CUPOLA_DEVICE void for_runs(int first, Function f) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 number = (first + i) * Config::kThreads + threadIdx.x;
      const int row = number / kRunsInRow, run = number % kRunsInRow;
      if (number < kRuns && result_row(row) < sizes_.rows &&
          result_run(run) * kWidth < sizes_.columns) {
        f(i, row, run);
      }
    }
  }

  CUPOLA_DEVICE void load(Epilogue (&runs)[kAtOnce], const Epilogue& epilogue, int first) const {
#pragma unroll
    for (Epilogue& run : runs) run = epilogue;
    for_runs(first, [&](int i, int row, int run) {
      runs[i].load(batch_, result_row(row), result_run(run));
    });
  }

  CUPOLA_DEVICE void finish(Epilogue& epilogue, int row, int run) const {
    f32 sums[kWidth];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto partial = load_run<kWidth>(&shared_.parts.at[part][row][run * kWidth]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        sums[i] = part == 0 ? partial.at[i] : sums[i] + partial.at[i];
    }
    epilogue.finish(batch_, result_row(row), result_run(run), sums);
  }

  Sizes<Index> sizes_;
  Shared& shared_;
  int rank_;
  Index batch_, row_, column_;
};

}  // namespace product
