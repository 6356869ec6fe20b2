#pragma once

// How gemm/halo.cuh stores: straight from the registers. The weights are so ordered that a lane
// holds runs of kRun adjacent columns, and four lanes a panel of four runs.

#include "gemm/halo_tiles.cuh"
#include "image/moments.cuh"
#include "mma/atoms.cuh"

namespace halo {

/// With Config::kKeepsResult the epilogue is a staged one, as in gemm/persistent_store.cuh.
/// Otherwise it loads and stores for itself, and the pointers are null.
template <class Config, class Epilogue>
struct Output {
  Epilogue epilogue;
  typename Config::Result* result;
  const typename Config::Result* residual;
  GroupMoments* moments;
};

/// A lane's moments of all that it stores of one image, for a norm over groups of Config::kGroup
/// columns. They go to [images, groups, workers, warps, pieces of a group], where the workers are
/// those that have the group's columns. A worker must keep to the same columns.
template <class Config>
class RunningMoments {
  static constexpr int kRun = Config::kRun, kPanels = Config::kColumns / (4 * kRun);
  static constexpr int kGroup = Config::kGroup, kPiece = Config::kPiece, kPieces = kRun / kPiece;
  static constexpr u32 kWarps = 4 * Config::kWarpgroups, kCluster = Config::kCluster;
  static constexpr u32 kAcross = Tiles<Config>::kAcross, kInGroup = kGroup / kPiece;

 public:
  CUPOLA_DEVICE RunningMoments(Worker worker, GroupMoments* moments)
      : worker_(worker), moments_(moments) {}

  CUPOLA_DEVICE void take(int panel, const f32 (&values)[kRun]) {
    GroupMoments(&own)[kPieces] = own_[panel];
    const f32 count = own[0].count;
    CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      own[piece].count = count;  // So that they share a division.
      own[piece].merge(GroupMoments::of<kPiece>(
          [&](int i) { return op::cast<typename Config::Result>(values[piece * kPiece + i]); }));
    }
  }

  /// Writes those of the images before `image`, even of the ones that the warp had no part in.
  CUPOLA_DEVICE void move_to(int image) {
#pragma unroll 1
    for (; image_ < image; ++image_) {
      CUPOLA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const f32 count = own_[panel][0].count;
        CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
          GroupMoments& own = own_[panel][piece];
          own.count = count;
          CUPOLA_UNROLL for (int lanes = 4; lanes < 32; lanes *= 2)
              own.merge(own.of_other_lane(lanes));
          write((panel * 4 + threadIdx.x % 4) * kRun + piece * kPiece, own);
          own = {};
        }
      }
    }
  }

 private:
  CUPOLA_DEVICE void write(u32 column, const GroupMoments& own) const {
    const u32 cluster = worker_.number / kCluster;
    const u32 worker = cluster / kAcross * kCluster + worker_.number % kCluster;
    column += cluster % kAcross * Config::kColumns;
    if (fragment_row() > 0 || column >= Config::kResultColumns) return;
    const i64 group = i64{image_} * (Config::kResultColumns / kGroup) + column / kGroup;
    const i64 warp = (group * (worker_.count / kAcross) + worker) * kWarps + threadIdx.x / 32;
    moments_[warp * kInGroup + column % kGroup / kPiece] = own;
  }

  const Worker worker_;
  GroupMoments* const moments_;
  int image_ = 0;
  GroupMoments own_[kPanels][kPieces] = {};
};

struct NoMoments {
  CUPOLA_DEVICE NoMoments(Worker, GroupMoments*) {}
  CUPOLA_DEVICE void take(int, const auto&) const {}
  CUPOLA_DEVICE void move_to(int) const {}
};

/// A warp's share of one tile. It goes panel by panel, through two rows of each layer.
template <class Config, class Epilogue>
class Store {
  using Index = typename Config::Index;
  using Result = typename Config::Result;
  static constexpr int kRun = Config::kRun, kWidth = Epilogue::kWidth;
  static constexpr int kPanels = Config::kColumns / (4 * kRun), kRows = 2 * Config::kLayers;
  static constexpr int kRuns = kPanels * kRows, kAhead = kRuns < 8 ? kRuns : 8;
  static constexpr int kAtOnce = kRun < 8 ? 32 / kRun : 2;

 public:
  using Accumulator = typename Config::Atom::Accumulator;
  using Sums = Accumulator[Config::kLayers * Config::kColumns / kMmaColumns];

  /// Starts the loads of the first few runs, so it must follow the wait for the previous kernel.
  CUPOLA_DEVICE Store(const Output<Config, Epilogue>& output, const Tiles<Config>& tiles,
                      const Tile& tile, int stack)
      : output_(output), column_(tiles.first_column(tile) + threadIdx.x % 4 * kRun) {
    CUPOLA_UNROLL for (int i = 0; i < kRows; ++i) {
      rows_[i] = tiles.row_of(tile, stack, i / 2, threadIdx.x / 32 % 4 * 2 + i % 2, fragment_row());
    }
    if constexpr (Config::kKeepsResult) {
      CUPOLA_UNROLL for (int number = 0; number < kAhead; ++number) load(number);
    }
  }

  template <class Running>
  CUPOLA_DEVICE void finish(const Sums& sums, Running& moments) {
    if constexpr (Config::kKeepsResult) {
      CUPOLA_UNROLL for (int number = 0; number < kRuns; ++number) {
        keep(number, sums_of(sums, number).at, moments);
        if (number + kAhead < kRuns) load(number + kAhead);
      }
    } else {
      CUPOLA_UNROLL for (int first = 0; first < kRuns; first += kAtOnce) pass_on(sums, first);
    }
  }

 private:
  /// One that is not inside the result has the indices of one that is.
  struct Spot {
    Index row, run;
    bool is_inside;

    CUPOLA_DEVICE Index position() const { return row * Config::kResultColumns + run * kWidth; }
  };

  CUPOLA_DEVICE Spot locate(int number, int lane = 0) const {
    const u32 column = column_ + number / kRows * 4 * kRun + lane;
    const bool is_in_row =
        Config::kResultColumns % Config::kColumns == 0 || column < Config::kResultColumns;
    const Index row = rows_[number % kRows];
    return {row < 0 ? 0 : row, Index(is_in_row ? column / kWidth : 0), is_in_row && row >= 0};
  }

  static CUPOLA_DEVICE Run<f32, kRun> sums_of(const Sums& sums, int number) {
    const int panel = number / kRows, row = number % kRows;
    const Accumulator* own = &sums[(row / 2 * Config::kColumns + panel * 4 * kRun) / kMmaColumns];
    Run<f32, kRun> total;
    CUPOLA_UNROLL for (int i = 0; i < kRun; ++i) total.at[i] = own[i / 2].at[row % 2][i % 2];
    return total;
  }

  CUPOLA_DEVICE void load(int number) {
    const Spot spot = locate(number);
    if (number % kRows == 0) (panels_[number / kRows] = output_.epilogue).prefetch(0, 0, spot.run);
    if constexpr (Config::kHasResidual) {
      residuals_[number % kAhead] =
          load_run<kRun>(or_zeros(output_.residual + spot.position(), spot.is_inside));
    }
  }

  template <class Running>
  CUPOLA_DEVICE void keep(int number, const f32* total, Running& moments) const {
    const Spot spot = locate(number);
    f32 values[kRun];
    if constexpr (Config::kHasResidual) {
      CUPOLA_UNROLL for (int i = 0; i < kRun; ++i) values[i] =
          widen(residuals_[number % kAhead].at[i]);
    }
    panels_[number / kRows].finish(0, spot.row, spot.run, total, values, values, spot.is_inside);
    if (!spot.is_inside) return;
    store_run(output_.result + spot.position(), values);
    moments.take(number / kRows, values);
  }

  /// Has the epilogue load for several runs, and then finish them.
  CUPOLA_DEVICE void pass_on(const Sums& sums, int first) const {
    Epilogue own[kAtOnce][kRun / kWidth];
    const auto for_each = [&](auto visit) {
      CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        CUPOLA_UNROLL for (int lane = 0; lane < kRun; lane += kWidth) {
          if (first + i < kRuns)
            visit(own[i][lane / kWidth], locate(first + i, lane), first + i, lane);
        }
      }
    };
    for_each([&](Epilogue& epilogue, const Spot& spot, int, int) {
      (epilogue = output_.epilogue).prefetch(0, spot.row, spot.run);
      epilogue.load(0, spot.row, spot.run);
    });
    for_each([&](const Epilogue& epilogue, const Spot& spot, int number, int lane) {
      if (spot.is_inside) epilogue.finish(0, spot.row, spot.run, sums_of(sums, number).at + lane);
    });
  }

  const Output<Config, Epilogue>& output_;
  const u32 column_;
  Index rows_[kRows];
  Epilogue panels_[kPanels];
  Run<Result, kRun> residuals_[kAhead];
};

}  // namespace halo
