#pragma once

// The sum of squares for an RMS norm of each head of the results. A head's lines are those of the
// kCluster blocks of a cluster. Shared has squares[kRows][kCluster].

#include "core/barrier.cuh"
#include "core/lanes.cuh"
#include "gemv/stream.cuh"

namespace gemv {

template <class Config>
class HeadSquares {
  static constexpr int kCluster = Config::kCluster, kLines = Sizes<Config>::kLines;

 public:
  /// The whole block calls this, and later share().
  explicit CUPOLA_DEVICE HeadSquares(typename Config::Shared& shared) : shared_(shared) {
    if constexpr (kCluster > 1) arrive_in_cluster();
  }

  /// Once the stream has its totals, gives those of this block, number `rank`, to all the head's.
  CUPOLA_DEVICE void share(const Stream<Config>& stream, int rows, u32 rank) const {
    if constexpr (kCluster > 1) wait_for_cluster();
    const int lane = threadIdx.x % 32;
    for (int row = threadIdx.x / 32; row < rows; row += Config::kWarps) {
      f32 squares = 0;
      for (int line = lane; line < kLines; line += 32) {
        const f32 total = widen(narrow<typename Config::Element>(stream.total(row, line)));
        squares += total * total;
      }
      squares = sum_of_lanes<32>(squares);
      f32* const own = &shared_.squares[row][rank];
      if constexpr (kCluster > 1) {
        if (lane < kCluster) *in_block(lane, own) = squares;
      } else if (lane == 0) {
        *own = squares;
      }
    }
    if constexpr (kCluster > 1) {
      meet_in_cluster();
    } else {
      __syncthreads();
    }
  }

  CUPOLA_DEVICE f32 total(int row) const {
    f32 sum = shared_.squares[row][0];
#pragma unroll
    for (int rank = 1; rank < kCluster; ++rank) sum += shared_.squares[row][rank];
    return sum;
  }

 private:
  typename Config::Shared& shared_;
};

/// For results that have no such norm.
struct NoSquares {
  explicit CUPOLA_DEVICE NoSquares(auto&) {}
  CUPOLA_DEVICE void share(const auto&, int, u32) const {}
  CUPOLA_DEVICE f32 total(int) const { return 0; }
};

}  // namespace gemv
