#pragma once

// From a tile's sums, through an epilogue, straight to memory.
//
// If one warp has the whole sum, it runs the epilogue on its registers. Otherwise the depth is
// shared out among groups of warps and the blocks of a cluster (split-K). The partial sums then
// meet in the shared memory of the block that owns their row, which adds them in a fixed order.

#include "core/barrier.cuh"
#include "core/lanes.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"
#include "mma/row_parts.cuh"
#include "mma/scheduler.cuh"

/// A normalised row's mean and scale, as gemm/row_moments.cuh leaves them.
using RowScaling = f32[2];

/// Config has kColumns, the tile's; kSplit blocks and kDepthGroups groups, which share the depth;
/// and kThreads, which all take part. Unless one warp has the whole sum, its Shared has the
/// `inbox` and `inbox_filled` of jit/shared_layout.h. For a LaterNorm the epilogue shows its first
/// result, and a part is a warp's columns if the warp has their whole sums, and else the tile's.
template <class Config, class Epilogue, class Tile, class WarpSums, class Norm = NoNorm>
class DirectStore {
  using Index = typename Config::Index;
  using Shared = typename Config::Shared;
  using Sum = typename WarpSums::Sum;
  static constexpr int kColumns = Config::kColumns, kSplit = Config::kSplit;
  static constexpr int kParts = kSplit * Config::kDepthGroups;
  static constexpr bool kDirect = kParts == 1;
  static constexpr int kOwnedRows = (Tile::kCount + kSplit - 1) / kSplit;

  static constexpr int kWidth = Epilogue::kWidth, kLayers = kLayersOf<Epilogue>;
  /// The columns of the result in a tile, and in a warp's share of it.
  static constexpr int kTileResults = kColumns / kLayers,
                       kWarpResults = WarpSums::kAcross * kMmaColumns / kLayers;
  static_assert(kLayers == 1 || kWarpResults % 16 == 0);
  /// The lanes that measure a row together are a power of two, of which some may have no run.
  static constexpr bool kPadsRows = kMeasures<Norm> && !kDirect;
  static constexpr int kRunsInRow = kPadsRows
                                        ? power_of_two_from(kTileResults / kWidth)
                                        : (kDirect ? kWarpResults / 4 : kTileResults) / kWidth;
  static constexpr int kRuns =
      kDirect ? 2 * WarpSums::kDown * kRunsInRow
              : (kOwnedRows * kRunsInRow + Config::kThreads - 1) / Config::kThreads;
  /// A thread's runs lie on lines: rows of its own sums, or else one for each run.
  static constexpr int kLines = kDirect ? 2 * WarpSums::kDown : kRuns;
  /// Whether the runs go down the lines first, and share each column's scale and bias.
  static constexpr bool kGoesDown =
      kDirect && sizeof(typename Config::Element) == 1 && Epilogue::kIsLight;
  /// Whether all the loads go before the product, and how many runs have theirs in flight.
  static constexpr bool kLoadsEarly = kRuns * kWidth <= (Config::kThreads <= 128 ? 48 : 32);
  static constexpr int kAtOnce =
      kLoadsEarly ? kRuns : (kGoesDown && kLines * kWidth >= 64 ? 64 : 32) / kWidth;

 public:
  /// The adjacent columns that a lane holds. The right factor must be interleaved for that many.
  static constexpr int kLaneColumns = kDirect && kWidth > 4 ? kWidth : 4;

  /// Where the tile lies in a result that is `columns` wide.
  struct Place {
    Tile tile;
    Index batch, column, columns;
    int rank;  ///< Of this block, among those that share the depth.
  };

  /// For a cluster. One thread calls this and publishes it, and all must meet before finish().
  static CUPOLA_DEVICE void open(Shared& shared, int rank) {
    const int rows = op::max(op::min(Tile::kCount - rank * kOwnedRows, kOwnedRows), 0);
    shared.inbox_filled.init(1);
    shared.inbox_filled.arrive_expecting(kParts * rows * kColumns * sizeof(Sum));
  }

  /// This works out what it can, and may precede the wait for the previous kernel.
  CUPOLA_DEVICE DirectStore(const Epilogue& epilogue, const Place& place, const Corner& corner,
                            Shared& shared)
      : epilogue_(epilogue),
        place_(place),
        corner_(corner),
        shared_(shared),
        first_(kept(kDirect ? corner.column / kLayers + threadIdx.x % 4 * kLaneColumns
                            : threadIdx.x)) {
    CUPOLA_UNROLL for (int i = 0; i < kKeptLines; ++i) {
      const Line line = find_line(i);
      lines_[i] = {kept(line.pixel), kept(line.row)};
    }
    if constexpr (kSplit > 1) {
      CUPOLA_UNROLL for (int i = 0; i < 2 * WarpSums::kDown; ++i) {
        const u32 pixel = Tile::pixel_in(corner.row_of(i));
        const Remote to =
            Remote::in_block(pixel / kOwnedRows % kSplit, part_of(pixel), shared.inbox_filled);
        owners_[i] = {kept(to.place), kept(pixel < Tile::kCount ? to.barrier : 0)};
      }
    }
    if constexpr (kLoadsEarly) prefetch(0);
  }

  /// This must follow it.
  CUPOLA_DEVICE void load() {
    if constexpr (kLoadsEarly) load(0);
  }

  CUPOLA_DEVICE void finish(const WarpSums& sums, const RowScaling* scalings = nullptr,
                            const Norm& norm = {}) {
    if constexpr (!kDirect) hand_over(sums);
    const auto finish_from = [&](int first) {
      if constexpr (!kLoadsEarly) prefetch(first), load(first);
      for_runs(first, [&](Epilogue& epilogue, int number, const TileSpot& spot) {
        f32 shown[kWidth] = {};
        if (spot.is_inside) {
          Sum totals[kLayers * kWidth];
          CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) {
            const Run<Sum, kWidth> total = sum(sums, number, spot, layer);
            CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) totals[layer * kWidth + i] = total.at[i];
          }
          if constexpr (kMeasures<Norm>) {
            epilogue.finish(place_.batch, spot.row, spot.run, totals, nullptr, shown);
          } else {
            epilogue.finish(place_.batch, spot.row, spot.run, totals, scalings[spot.pixel]);
          }
        }
        if constexpr (kMeasures<Norm>) measure(norm, number, spot, shown);
      });
    };
    if constexpr (kDirect) {
      unrolled<(kRuns + kAtOnce - 1) / kAtOnce>([&](int i) { finish_from(i * kAtOnce); });
    } else {
#pragma unroll 1
      for (int first = 0; first < kRuns; first += kAtOnce) finish_from(first);
    }
  }

 private:
  /// A run in the tile, and in the result. One that is not inside has the indices of one that is.
  struct TileSpot {
    u32 pixel, column;
    Index row, run;
    bool is_inside;
  };

  struct Line {
    u32 pixel;
    Index row;
  };
  static constexpr int kKeptLines = kLines <= 4 && (kDirect || kLoadsEarly) ? kLines : 0;

  CUPOLA_DEVICE Line find_line(int i) const {
    const u32 owned = (i * Config::kThreads + first_) / kRunsInRow;
    const u32 pixel = kDirect              ? Tile::pixel_in(corner_.row_of(i))
                      : owned < kOwnedRows ? place_.rank * kOwnedRows + owned
                                           : Tile::kCount;
    return {pixel, place_.tile.row_of(pixel)};
  }

  static CUPOLA_DEVICE int line_of(int number) {
    return kGoesDown ? number % kLines : kDirect ? number / kRunsInRow : number;
  }
  /// Where a run starts among this lane's sums of a line.
  static CUPOLA_DEVICE int start_of(int number) {
    return (kGoesDown ? number / kLines : number % kRunsInRow) * kWidth;
  }

  CUPOLA_DEVICE TileSpot locate(int number) const {
    const int line = line_of(number), own = start_of(number);
    const auto [pixel, row] = kKeptLines > 0 ? lines_[line] : find_line(line);
    const u32 column = kDirect ? first_ + own / kLaneColumns * 4 * kLaneColumns + own % kLaneColumns
                               : (number * Config::kThreads + first_) % kRunsInRow * kWidth;
    const Index along = place_.column + column;
    const bool is_in_row = kPadsRows
                               ? column < kTileResults
                               : (place_.columns % kTileResults == 0) | (along < place_.columns);
    return {pixel, column, op::max<Index>(row, 0), is_in_row ? quotient<Index>(along, kWidth) : 0,
            bool((row >= 0) & is_in_row)};
  }

  template <class Function>
  CUPOLA_DEVICE void for_runs(int first, Function f) {
    CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      if (kRuns % kAtOnce == 0 || first + i < kRuns) f(runs_[i], first + i, locate(first + i));
    }
  }

  CUPOLA_DEVICE void prefetch(int first) {
    for_runs(first, [&](Epilogue& epilogue, int number, const TileSpot& spot) {
      if (kGoesDown && line_of(number) > 0) {
        epilogue = runs_[(number - 1) % kAtOnce];
      } else {
        epilogue = epilogue_;
        epilogue.prefetch(place_.batch, spot.row, spot.run);
      }
    });
  }

  CUPOLA_DEVICE void load(int first) {
    for_runs(first, [&](Epilogue& epilogue, int, const TileSpot& spot) {
      epilogue.load(place_.batch, spot.row, spot.run);
    });
  }

  CUPOLA_DEVICE void measure(const Norm& norm, int number, const TileSpot& spot,
                             const f32 (&shown)[kWidth]) {
    const auto stored = [&](int i) { return widen(narrow<typename Config::Element>(shown[i])); };
    if (!kDirect || number % kRunsInRow == 0) part_.start(stored(0));
    if (kDirect || spot.is_inside) {
      CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) part_.add(stored(i));
    }
    if (kDirect && (number + 1) % kRunsInRow != 0) return;
    const u32 column = place_.column + (kDirect ? corner_.column : 0);
    part_.store(norm, column / Norm::kColumns, spot.row, spot.is_inside);
  }

  /// The inbox has a word for each sum, of whatever type.
  CUPOLA_DEVICE Sum* in_inbox(int part, u32 row, u32 column) const {
    return reinterpret_cast<Sum*>(&late(shared_).inbox[part][row][column]);
  }

  /// Where the owner of a pixel will look for this lane's first partial sums.
  CUPOLA_DEVICE Sum* part_of(u32 pixel) const {
    const int part = place_.rank * Config::kDepthGroups + corner_.share;
    return in_inbox(part, pixel % kOwnedRows, corner_.column_of(0));
  }

  /// Gives each partial sum to its owner, and waits for this block's.
  CUPOLA_DEVICE void hand_over(const WarpSums& sums) const {
    CUPOLA_UNROLL for (int i = 0; i < 2 * WarpSums::kDown; ++i) {
      const u32 pixel = Tile::pixel_in(corner_.row_of(i));
      if (kSplit == 1 ? pixel >= Tile::kCount : owners_[i].barrier == 0) continue;
      CUPOLA_UNROLL for (int j = 0; j < WarpSums::kAcross / 2; ++j) {
        if constexpr (kSplit == 1) {
          store_run(part_of(pixel) + 16 * j, sums.four(i, j).at);
        } else {
          owners_[i].send(16 * j * sizeof(Sum), sums.four(i, j));
        }
      }
    }
    if constexpr (kSplit == 1) {
      meet_in_block<Config::kThreads>();
    } else {
      shared_.inbox_filled.wait();  // No block exits before what is sent to it has arrived.
    }
  }

  CUPOLA_DEVICE Run<Sum, kWidth> sum(const WarpSums& sums, int number, const TileSpot& spot,
                                     int layer) const {
    Run<Sum, kWidth> total;
    if constexpr (kDirect) {
      CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) {
        const int along = start_of(number) + i;
        total.at[i] =
            sums.four(line_of(number), along / 4 + layer * kWarpResults / 16).at[along % 4];
      }
    } else {
      const u32 row = (number * Config::kThreads + first_) / kRunsInRow;
      const u32 column =
          spot.column + (spot.column / kWarpResults * (kLayers - 1) + layer) * kWarpResults;
      total = load_run<kWidth>(in_inbox(0, row, column));
      CUPOLA_UNROLL for (int part = 1; part < kParts; ++part) {
        const Run<Sum, kWidth> more = load_run<kWidth>(in_inbox(part, row, column));
        CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) total.at[i] += more.at[i];
      }
    }
    return total;
  }

  const Epilogue epilogue_;
  const Place place_;
  const Corner corner_;
  Shared& shared_;
  /// This thread's first column, or else its first run among those of the block.
  const u32 first_;
  Line lines_[kLines];
  Remote owners_[2 * WarpSums::kDown];
  Epilogue runs_[kAtOnce];
  PartMeasure<Norm, kDirect ? 4 : kRunsInRow> part_;
};
