#pragma once

// A block of a product of few rows. It takes some *columns* of the results, each of which needs the
// sums of one line for each *tap*. So a gate meets its up-projection, and an element meets the one
// that a rotary embedding turns it with, wherever their weights lie. gemv/stream.cuh has the
// Config.

#include "gemv/head_norm.cuh"
#include "gemv/input.cuh"

namespace gemv {

/// row(column) is the row of a matrix of `weights` that a column needs. For narrow weights,
/// groups(row, number) is a Group.
template <class Row, class Groups>
struct Tap {
  const u8* weights;
  Row row;
  Groups groups;
};
template <class Row, class Groups>
Tap(const u8*, Row, Groups) -> Tap<Row, Groups>;

/// Printed functors that each store one element for a row and a column. A copy of them holds the
/// operands between load() and finish(), which is given a sum for each tap, and then the head's
/// squares.
template <class... Each>
struct Stores : Each... {
  CUPOLA_DEVICE void load(auto row, auto column) { (Each::load(row, column), ...); }
  CUPOLA_DEVICE void finish(auto row, auto column, const f32* sums) const {
    (Each::finish(row, column, sums), ...);
  }
};

/// What is the same for all of a kernel's blocks.
template <class Index>
struct Launch {
  Index rows;
  Index row_tiles;  ///< Their blocks are neighbours, and so read the same weights at the same time.
  Trigger trigger;
};

/// For taps and stores that have kAllColumns. With kNormsHeads, a cluster's columns are a head.
template <class Config, int kAllColumns, bool kNormsHeads, class... Taps>
class Block {
  using Index = typename Config::Index;
  using Sizes = gemv::Sizes<Config>;
  static constexpr int kThreads = Sizes::kThreads, kColumns = Sizes::kLines / sizeof...(Taps);
  static constexpr u32 kCluster = Config::kCluster;
  static constexpr int kRounds = (Config::kRows * kColumns + kThreads - 1) / kThreads;

 public:
  /// `tile` counts from the first with these taps. The first of all stores what a prologue makes.
  template <class Input, class Source, class Epilogue>
  static CUPOLA_DEVICE void run(const Launch<Index>& launch, u32 tile, bool has_first,
                                const Source& source, const Epilogue& epilogue,
                                const Taps&... taps) {
    const u32 rank = tile % kCluster, cluster = tile / kCluster;
    const Index top = cluster % static_cast<u32>(launch.row_tiles) * Config::kRows;
    const Rows<Index> rows{top, static_cast<int>(min(launch.rows - top, Index{Config::kRows}))};
    const Index left = (cluster / static_cast<u32>(launch.row_tiles) * kCluster + rank) * kColumns;
    auto& shared = dynamic_shared<typename Config::Shared>();

    Stream<Config> stream(shared, [&](int line) { return line_of(left, line, taps...); });
    Input input(shared, rows, source);
    const Choose<kNormsHeads, HeadSquares<Config>, NoSquares> squares(shared);
    stream.prefill();
    if constexpr (Config::kBits < 16) {
      int tap = 0;
      (load_groups(stream, left, tap++ * kColumns, taps), ...);
    }
    input.prefetch();

    wait_for_previous_kernel();
    launch.trigger.reach(Trigger::kAfterWait);
    stream.prefill(input);
    Epilogue epilogues[kRounds];
    for_results(rows, left, [&](int round, int row, int column) {
      epilogues[round] = epilogue;
      epilogues[round].load(rows.first + row, left + column);
    });
    input.prepare(has_first && left == 0);
    __syncthreads();
    stream.multiply(input, launch.trigger);
    __syncthreads();
    squares.share(stream, rows.count, rank);

    for_results(rows, left, [&](int round, int row, int column) {
      f32 sums[sizeof...(Taps) + 1];
#pragma unroll
      for (int tap = 0; tap < sizeof...(Taps); ++tap) {
        sums[tap] = stream.total(row, tap * kColumns + column);
      }
      sums[sizeof...(Taps)] = squares.total(row);
      epilogues[round].finish(rows.first + row, left + column, sums);
    });
  }

 private:
  /// Columns past the last repeat that one.
  static CUPOLA_DEVICE Index clamped(Index column) {
    return kAllColumns % kColumns == 0 ? column : min(column, Index{kAllColumns - 1});
  }

  static CUPOLA_DEVICE const u8* line_of(Index left, int line, const Taps&... taps) {
    const Index column = clamped(left + residue(line, kColumns));
    const u8* start = nullptr;
    int tap = 0;
    ((start = quotient(line, kColumns) >= tap++
                  ? taps.weights + i64{taps.row(column)} * Sizes::kLineBytes
                  : start),
     ...);
    return start;
  }

  template <class Tap>
  static CUPOLA_DEVICE void load_groups(Stream<Config>& stream, Index left, int first_line,
                                        const Tap& tap) {
    constexpr int kGroups = Sizes::kGroups, kAll = kColumns * kGroups;
    constexpr int kBurst = kAll < 8 * kThreads ? (kAll + kThreads - 1) / kThreads : 8;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kAll; first += kBurst * kThreads) {
      Group groups[kBurst];
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const u32 place = min(first + i * kThreads, u32{kAll - 1});
        groups[i] = tap.groups(tap.row(clamped(left + place / kGroups)), place % kGroups);
      }
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const u32 place = first + i * kThreads;
        if (place < kAll) stream.set(first_line + place / kGroups, place % kGroups, groups[i]);
      }
    }
  }

  /// Calls work(round, row, column) for each result of this thread's, counted within the block.
  template <class Work>
  static CUPOLA_DEVICE void for_results(Rows<Index> rows, Index left, const Work& work) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 place = round * kThreads + threadIdx.x;
      const int row = place / kColumns, column = place % kColumns;
      const bool is_inside = kAllColumns % kColumns == 0 || left + column < kAllColumns;
      if (row < rows.count && is_inside) work(round, row, column);
    }
  }
};

template <class Config, class Input, int kAllColumns, bool kNormsHeads, class Source,
          class Epilogue, class... Taps>
CUPOLA_DEVICE void run(const Launch<typename Config::Index>& launch, u32 tile, bool has_first,
                       const Source& source, const Epilogue& epilogue, const Taps&... taps) {
  Block<Config, kAllColumns, kNormsHeads, Taps...>::template run<Input>(launch, tile, has_first,
                                                                        source, epilogue, taps...);
}

}  // namespace gemv
