#pragma once

// A row-major matrix in shared memory: a block fills it, and warps read it as mma operands.

#include "mma/atoms.cuh"

template <class Atom, int kRows, int kColumns>
struct alignas(kChunkBytes) Tile {
  using T = typename Atom::Left;
  static_assert(kColumns % Atom::kDepth == 0);
  static constexpr int kChunk = kChunkElements<T>;
  /// An odd number of chunks, so that eight successive rows share no bank.
  static constexpr int kPitch = kColumns + kChunk;

  T at[kRows][kPitch];

  /// One thread's part in filling a tile from a matrix whose rows are `stride` apart, and made of
  /// whole, aligned chunks. Making one reads nothing, so it can precede the wait for the matrix.
  template <int kThreads>
  class Fetcher {
    // A thread keeps to one column, so that its addresses differ by constants.
    static constexpr int kChunks = kColumns / kChunk, kStep = kThreads / kChunks;
    static_assert(kStep > 0, "a row has more chunks than the block has threads");

   public:
    using Started = Copies<(kRows + kStep - 1) / kStep>;

    CUPOLA_DEVICE Fetcher(Tile& tile, const T* matrix, i64 stride)
        : to_(tile.address(row(), column())),
          from_(matrix + row() * stride + column()),
          stride_(stride) {
      prepare_copy(to_, from_);
    }

    /// Starts copying the `rows` by `columns` elements that begin `offset` into the matrix to the
    /// tile's top left corner, and zeros to the rest of it.
    CUPOLA_DEVICE Started fetch(i64 offset, int rows, int columns) const {
      return gather([&](int) { return offset; }, rows, columns);
    }

    /// The same, with an offset(row) for each row.
    template <class Offset>
    CUPOLA_DEVICE Started gather(Offset offset, int rows, int columns) const {
      Started copies;
      if (kThreads % kChunks != 0 && row() >= kStep) return copies;
      const int rows_left = column() < columns ? rows - row() : 0;
#pragma unroll
      for (int i = 0; i < kRows; i += kStep) {
        if (i + kStep > kRows && i + row() >= kRows) break;
        copies.start(i / kStep, to_ + i * kPitch * sizeof(T),
                     from_ + offset(row() + i) + i * stride_, i < rows_left);
      }
      return copies;
    }

   private:
    static CUPOLA_DEVICE int row() { return threadIdx.x / kChunks; }
    static CUPOLA_DEVICE int column() { return threadIdx.x % kChunks * kChunk; }

    SharedAddress to_;
    const T* from_;
    i64 stride_;
  };

  // Each load reads the block whose top left corner is at `row` and `column`.

  /// 16 rows, summed along Atom::kDepth columns.
  CUPOLA_DEVICE FragmentA load_a(int row, int column) const {
    return as_a(to_operands<Atom>(
        load_matrices(address(row + lane() % 16, column + lane() / 16 * kChunk))));
  }

  /// 16 rows, summed along Atom::kDepth columns.
  CUPOLA_DEVICE FragmentPair load_b(int row, int column) const {
    return as_pair(to_operands<Atom>(load_matrices(
        address(row + lane() / 16 * 8 + lane() % 8, column + lane() / 8 % 2 * kChunk))));
  }

  /// 16 columns, summed along Atom::kDepth rows, which come in the order of to_fragment().
  CUPOLA_DEVICE FragmentPair load_b_transposed(int row, int column) const {
    if constexpr (Atom::kTransposes) {
      return as_pair(
          load_matrices_transposed(address(row + lane() % 16, column + lane() / 16 * kChunk)));
    } else {
      row += fragment_column();
      column += fragment_row();
      return {to_operand<Atom>(at[row][column]), to_operand<Atom>(at[row + 1][column]),
              to_operand<Atom>(at[row][column + 8]), to_operand<Atom>(at[row + 1][column + 8])};
    }
  }

 private:
  static CUPOLA_DEVICE u32 lane() { return threadIdx.x % 32; }

  CUPOLA_DEVICE SharedAddress address(u32 row, u32 column) const {
    return shared_address(this) + (row * kPitch + column) * u32{sizeof(T)};
  }
};
