#pragma once

// A row-major matrix in shared memory: a block fills it, and warps read it as mma operands.

#include "mma.cuh"

/// B for two adjacent accumulators.
struct FragmentPair {
  FragmentB at[2];
};

template <class T, int kRows, int kColumns>
struct alignas(kChunkBytes) Tile {
  static_assert(kColumns % kMmaDepth<T> == 0);
  static constexpr int kChunk = kChunkElements<T>;
  /// An odd number of chunks, so that eight successive rows share no bank.
  static constexpr int kPitch = kColumns + kChunk;

  T at[kRows][kPitch];

  /// The block's kThreads start copying a matrix of `rows` by `columns` into the top left corner,
  /// and zeros into the rest. Its rows are `stride` apart, and made of whole, aligned chunks.
  template <int kThreads>
  CUPOLA_DEVICE void fetch(const T* from, i64 stride, int rows, int columns) {
    // A thread keeps to one column, so that its addresses differ by constants.
    constexpr int kChunks = kColumns / kChunk, kStep = kThreads / kChunks;
    static_assert(kStep > 0, "a row has more chunks than the block has threads");
    const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kChunk;
    if (kThreads % kChunks != 0 && row >= kStep) return;
    const int rows_left = column < columns ? rows - row : 0;
    from += row * stride + column;
#pragma unroll
    for (int i = 0; i < kRows; i += kStep) {
      if (i + kStep <= kRows || i + row < kRows) {
        copy_async(address(row + i, column), from + i * stride, i < rows_left);
      }
    }
  }

  // Each load reads the block whose top left corner is at `row` and `column`.

  /// 16 rows, summed along kMmaDepth<T> columns.
  CUPOLA_DEVICE FragmentA load_a(int row, int column) const {
    const auto [m] =
        to_operands<T>(load_matrices(address(row + lane() % 16, column + lane() / 16 * kChunk)));
    return {m[0], m[1], m[2], m[3]};
  }

  /// 16 rows, summed along kMmaDepth<T> columns.
  CUPOLA_DEVICE FragmentPair load_b(int row, int column) const {
    const auto [m] = to_operands<T>(load_matrices(
        address(row + lane() / 16 * 8 + lane() % 8, column + lane() / 8 % 2 * kChunk)));
    return {m[0], m[1], m[2], m[3]};
  }

  /// 16 columns, summed along kMmaDepth<T> rows, which come in the order of to_fragment().
  CUPOLA_DEVICE FragmentPair load_b_transposed(int row, int column) const {
    if constexpr (is_half<T>) {
      const auto [m] =
          load_matrices_transposed(address(row + lane() % 16, column + lane() / 16 * kChunk));
      return {m[0], m[1], m[2], m[3]};
    } else {
      row += fragment_column();
      column += fragment_row();
      return {round_to_tf32(at[row][column]), round_to_tf32(at[row + 1][column]),
              round_to_tf32(at[row][column + 8]), round_to_tf32(at[row + 1][column + 8])};
    }
  }

 private:
  static CUPOLA_DEVICE u32 lane() { return threadIdx.x % 32; }

  CUPOLA_DEVICE SharedAddress address(u32 row, u32 column) const {
    return shared_address(this) + (row * kPitch + column) * u32{sizeof(T)};
  }
};
