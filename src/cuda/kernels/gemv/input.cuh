#pragma once

// How the few rows of a product's input reach shared memory. Each kind has:
//
//   prefetch()                  reads weights, and may precede the wait for the previous kernel
//   prepare(is_first)           follows that wait. The whole block calls it, and then a barrier.
//   fetch(room, piece)          starts a warp's copies of a piece, to its room in a stage
//   row(room, piece, number)    where a row's piece lies. Rows past the last repeat that one.

#include "gemv/stream.cuh"
#include "generic/reduce.cuh"

namespace gemv {

/// The input's rows that a block takes.
template <class Index>
struct Rows {
  Index first;
  int count;
};

/// Rows that lie in memory. Each piece comes with its weights, so they may have any length.
template <class Config>
class StreamedInput {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kPiece = Sizes<Config>::kPiece, kChunks = kPiece / kChunkElements<T>;
  static constexpr int kPitch = kPiece * sizeof(T) + Sizes<Config>::kPadding;

 public:
  CUPOLA_DEVICE StreamedInput(typename Config::Shared&, Rows<Index> rows, const T* data)
      : data_(data + i64{rows.first} * Config::kDepth), rows_(rows.count) {}

  CUPOLA_DEVICE void prefetch() const {}
  CUPOLA_DEVICE void prepare(bool) const {}

  CUPOLA_DEVICE void fetch(u8* room, int piece) const {
    const int lane = threadIdx.x % 32, chunk = lane % kChunks;
    const int column = piece * kPiece + chunk * kChunkElements<T>;
#pragma unroll
    for (int top = 0; top < Config::kRows; top += 32 / kChunks) {
      if (const int row = top + lane / kChunks; row < rows_) {
        copy_async(shared_address(room) + row * kPitch + chunk * kChunkBytes,
                   data_ + row * Config::kDepth + column,
                   Config::kDepth % kPiece == 0 || column < Config::kDepth);
      }
    }
  }

  CUPOLA_DEVICE const T* row(const u8* room, int, int number) const {
    return reinterpret_cast<const T*>(room + min(number, rows_ - 1) * kPitch);
  }

 private:
  const T* data_;
  int rows_;
};

/// Rows that each block computes, as a norm's are, into Shared's input[kRows][whole pieces and
/// padding]. A team of the Prologue's Threads takes a row:
///
///   prefetch()                         reads the weights that are the same for all rows
///   compute(row, to, keeps, stores)    puts the row at `to` if it `keeps`, and if it `stores`,
///                                      writes whatever else it has made to global memory
template <class Config, class Prologue>
class ComputedInput {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  using Threads = typename Prologue::Threads;
  static constexpr int kPiece = Sizes<Config>::kPiece;

 public:
  CUPOLA_DEVICE ComputedInput(typename Config::Shared& shared, Rows<Index> rows,
                              const Prologue& prologue)
      : shared_(shared), rows_(rows), prologue_(prologue) {}

  CUPOLA_DEVICE void prefetch() {
    prologue_.prefetch();
    constexpr int kTail = Sizes<Config>::kPieces * kPiece - Config::kDepth;
    if constexpr (kTail > 0) {
      for (int i = threadIdx.x; i < rows_.count * kTail; i += Threads::kThreads) {
        shared_.input[i / kTail][Config::kDepth + i % kTail] = {};
      }
    }
  }

  CUPOLA_DEVICE void prepare(bool is_first) const {
#pragma unroll 1
    for (int top = 0; top < rows_.count; top += Threads::kThreads / Threads::kSize) {
      const bool is_spare = top + Threads::slot() >= rows_.count;
      const int row = is_spare ? top : top + Threads::slot();
      prologue_.compute(rows_.first + row, shared_.input[row], !is_spare, is_first && !is_spare);
    }
  }

  CUPOLA_DEVICE void fetch(u8*, int) const {}

  CUPOLA_DEVICE const T* row(const u8*, int piece, int number) const {
    return &shared_.input[min(number, rows_.count - 1)][piece * kPiece];
  }

 private:
  typename Config::Shared& shared_;
  Rows<Index> rows_;
  Prologue prologue_;
};

/// For rows that are too many for each block to compute: a kernel before the product, in which a
/// block takes one of them. It lets the product fetch its weights meanwhile.
template <class Config, class Prologue>
CUPOLA_DEVICE void compute_row(typename Config::Index row, Prologue prologue,
                               typename Config::Element* input) {
  let_next_kernel_start();
  prologue.prefetch();
  wait_for_previous_kernel();
  prologue.compute(row, input + i64{row} * Config::kDepth, true, true);
}

}  // namespace gemv
