#pragma once

// For a group norm after gemm/cp_async.cuh: a block reads back the tile that it has just stored,
// which is still in the cache, and takes its moments.

#include "image/moments.cuh"
#include "mma/scheduler.cuh"

/// The result has kChannels columns and `tiles` tiles down, each within an image of `pixels`. The
/// moments are [images, groups, tiles of an image, pieces of a group].
template <class Config, int kChannels, int kGroup, int kRun, int kPiece, class T>
CUPOLA_DEVICE void take_tile_moments(u32 number, u32 tiles, i64 pixels, const T* result,
                                     GroupMoments* moments) {
  constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kPieces = kRun / kPiece;
  // A warp reads two adjacent runs in each of 16 rows.
  constexpr int kAcross = 2, kDown = 32 / kAcross, kWarps = Config::kThreads / 32;
  const auto [down, slice] =
      cell_at<Config::kBand>(number, {tiles, u32(tiles_over(kChannels, kColumns))});
  const u32 in_image = tiles_over(pixels, kRows), image = down / in_image, tile = down % in_image;
  const u32 first = threadIdx.x % 32 / kAcross;
  const int rows = op::min<i64>(pixels - i64{tile} * kRows, kRows);
  result += (image * pixels + i64{tile} * kRows) * kChannels;
  __syncthreads();
#pragma unroll 1
  for (u32 run = threadIdx.x / 32 * kAcross; run < kColumns / kRun; run += kWarps * kAcross) {
    const u32 column = slice * kColumns + (run + threadIdx.x % kAcross) * kRun;
    Run<T, kRun> values[kRows / kDown];
    CUPOLA_UNROLL for (int i = 0; i < kRows / kDown; ++i) {
      const int row = first + i * kDown;
      values[i] = load_run<kRun>(
          or_zeros(result + i64{row} * kChannels + column, (row < rows) & (column < kChannels)));
    }
    CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      GroupMoments own{};
      CUPOLA_UNROLL for (int i = 0; i < kRows / kDown; ++i) {
        GroupMoments more = GroupMoments::of<kPiece>(
            [&](int j) { return widen(values[i].at[piece * kPiece + j]); });
        more.count = first + i * kDown < rows ? kPiece : 0;
        own.merge(more);
      }
      CUPOLA_UNROLL for (int lanes = kAcross; lanes < 32; lanes *= 2)
          own.merge(own.of_other_lane(lanes));
      const u32 at = column + piece * kPiece;
      const i64 group = i64{image} * (kChannels / kGroup) + at / kGroup;
      if (first == 0 && column < kChannels) {
        moments[(group * in_image + tile) * (kGroup / kPiece) + at % kGroup / kPiece] = own;
      }
    }
  }
}
