#pragma once

// One step of a product's factor in shared memory, and how a block fills it.

#include "mma.cuh"

namespace product {

/// A step takes this many chunks of each row: 128 bytes.
constexpr int kStepChunks = 8;

/// Chunk c of row r lies at c ^ r % 8. Both ldmatrix and wgmma read that without bank conflicts.
template <int kRows>
struct Stage {
  Run<u32, 4> at[kRows][kStepChunks];
};

CUPOLA_DEVICE u32 place_in_stage(u32 row, u32 chunk) {
  return (row * kStepChunks + (chunk ^ row % 8)) * kChunkBytes;
}

/// Where a chunk of a factor is in memory. If it is not inside, it is zeros.
struct Located {
  const void* address;
  bool is_inside;
};

/// A thread's part in filling stages from a factor, which is a printed functor with either
///   Located locate(batch, row, chunk), if kInMemory, and the chunk is copied asynchronously; or
///   void compute(batch, row, chunk, values), which may do any scalar work.
/// kAlongRows says that neighbouring rows, not chunks, are neighbours in memory, and kReadOnce that
/// the data should leave the cache first.
///
/// With kInterleaved, each 16 rows are so ordered that the four results which a lane holds of two
/// adjacent accumulators are adjacent columns.
template <class Config, class Factor, int kRows, bool kInterleaved>
class Filler {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kRowsAtOnce = Config::kThreads / kStepChunks;
  static_assert(kRowsAtOnce % 16 == 0 && kRows % 16 == 0);

 public:
  CUPOLA_DEVICE Filler(const Factor& factor, Index batch, Index first_row, Index rows,
                       Index first_chunk, Index chunks)
      : factor_(factor),
        batch_(batch),
        row_(first_row + (kInterleaved ? interleave(slot()) : slot())),
        rows_(rows),
        chunk_(first_chunk + column()),
        chunks_(chunks) {}

  CUPOLA_DEVICE void fill(Stage<kRows>& stage, Index step) const {
    const Index chunk = chunk_ + step * kStepChunks;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      if (i + kRowsAtOnce > kRows && i + slot() >= kRows) break;
      const u32 place = place_in_stage(slot(), column()) + i * kStepChunks * kChunkBytes;
      const bool exists = (Config::kWholeSteps || chunk < chunks_) && row_ + i < rows_;
      if constexpr (Factor::kInMemory) {
        const Located found = factor_.locate(batch_, row_ + i, chunk);
        copy_async<Factor::kReadOnce>(shared_address(&stage) + place, found.address,
                                      exists & found.is_inside);
      } else {
        f32 values[kChunkElements<T>] = {};
        if (exists) factor_.compute(batch_, row_ + i, chunk, values);
        store_run(reinterpret_cast<T*>(reinterpret_cast<u8*>(&stage) + place), values);
      }
    }
  }

 private:
  static CUPOLA_DEVICE int slot() {
    return Factor::kAlongRows ? threadIdx.x % kRowsAtOnce : threadIdx.x / kStepChunks;
  }
  static CUPOLA_DEVICE int column() {
    return Factor::kAlongRows ? threadIdx.x / kRowsAtOnce : threadIdx.x % kStepChunks;
  }
  static CUPOLA_DEVICE int interleave(int row) {
    return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2;
  }

  const Factor& factor_;
  Index batch_, row_, rows_, chunk_, chunks_;
};

}  // namespace product
