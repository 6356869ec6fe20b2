#pragma once

// How the warps of a block share a tile of a product.

#include "core/scalar.cuh"
#include "mma/atoms.cuh"

/// threadIdx.x / kThreads. The shuffle shows the assembler that it is the same throughout a warp.
template <int kThreads = 32>
CUPOLA_DEVICE u32 uniform_number() {
  return __shfl_sync(~0u, threadIdx.x / kThreads, 0);
}

/// Calls f(i) for each i below kCount. NVRTC leaves a long loop rolled whatever the pragma says,
/// and then puts the sums in local memory.
template <int kCount, class Function>
CUPOLA_DEVICE void unrolled(const Function& f) {
  if constexpr (kCount > 0) unrolled<kCount - 1>(f), f(kCount - 1);
}

/// Where a warp's rectangle of the tile starts, and which share of the depth it sums.
///
/// Each 16 rows of the right factor are so ordered, by interleave(), that the four results which a
/// lane holds of two adjacent accumulators are adjacent columns.
struct Corner {
  int row, column, share;

  /// This lane's row number i, and the first of its columns in the block of 16 number j.
  CUPOLA_DEVICE u32 row_of(int i) const { return row + 8 * i + fragment_row(); }
  CUPOLA_DEVICE u32 column_of(int j) const { return column + 16 * j + 2 * fragment_column(); }
};

template <class Atom, int kRows, int kColumns>
struct Accumulators : Corner {
  using Sum = typename Atom::Accumulator::Element;
  static constexpr int kDown = kRows / kMmaRows, kAcross = kColumns / kMmaColumns;

  typename Atom::Accumulator at[kDown][kAcross] = {};

  CUPOLA_DEVICE Run<Sum, 4> four(int i, int j) const {
    const auto &low = at[i / 2][2 * j].at[i % 2], &high = at[i / 2][2 * j + 1].at[i % 2];
    return {low[0], low[1], high[0], high[1]};
  }

  /// The operands for one mma's worth of the depth.
  struct Fragments {
    FragmentA a[kDown];
    FragmentPair b[kAcross / 2];
  };

  /// left(i) gives A for row block i, and right(j) B for column block j.
  template <class Left, class Right>
  static CUPOLA_DEVICE Fragments load(Left left, Right right) {
    Fragments loaded;
    CUPOLA_UNROLL for (int i = 0; i < kDown; ++i) loaded.a[i] = left(i);
    CUPOLA_UNROLL for (int j = 0; j < kAcross / 2; ++j) loaded.b[j] = right(j);
    return loaded;
  }

  CUPOLA_DEVICE void multiply(const Fragments& x) {
    CUPOLA_UNROLL for (int j = 0; j < kAcross; ++j) {
      CUPOLA_UNROLL for (int i = 0; i < kDown; ++i)
          Atom::mma(&at[i][j], x.a[i], x.b[j / 2].at[j % 2]);
    }
  }

  template <class Left, class Right>
  CUPOLA_DEVICE void multiply(Left left, Right right) {
    multiply(load(left, right));
  }
};

/// The column whose weights belong in `row` of the right factor, for a lane to hold runs of
/// kLaneColumns. It moves the bits of `row`.
template <int kLaneColumns = 4>
CUPOLA_DEVICE int interleave(int row) {
  constexpr int kMoved = 4 * kLaneColumns - 2;
  return (row & ~kMoved) | (row & 6) * (kLaneColumns / 2) | (row & kMoved & ~6) >> 2;
}

/// 16 columns of a right factor, for one step of the depth, packed as the lanes hold them.
struct PackedPair {
  Run<u32, 4> lanes[32];

  CUPOLA_DEVICE Matrices words() const {
    const auto [own] = lanes[threadIdx.x % 32];
    return {own[0], own[1], own[2], own[3]};
  }
  template <class Atom>
  CUPOLA_DEVICE FragmentPair load() const {
    return as_pair(to_operands<Atom>(words()));
  }
};

template <int kThreads, class Array>
using ArrayCopies = Copies<(sizeof(Array) / kChunkBytes + kThreads - 1) / kThreads>;

/// Starts copying an array, as a block of kThreads.
template <int kThreads, class Array>
[[nodiscard]] CUPOLA_DEVICE ArrayCopies<kThreads, Array> start_copying(Array& to,
                                                                       const void* from) {
  constexpr int kChunks = sizeof(Array) / kChunkBytes;
  ArrayCopies<kThreads, Array> copies;
  CUPOLA_UNROLL for (int i = 0; i < kChunks; i += kThreads) {
    const u32 byte = (i + threadIdx.x) * kChunkBytes;
    if (i + kThreads <= kChunks || byte < sizeof(Array)) {
      copies.start(i / kThreads, shared_address(&to) + byte, static_cast<const u8*>(from) + byte);
    }
  }
  return copies;
}

/// The same, and lands it.
template <int kThreads, class Array>
CUPOLA_DEVICE void copy_array(Array& to, const void* from) {
  start_copying<kThreads>(to, from).land();
}
