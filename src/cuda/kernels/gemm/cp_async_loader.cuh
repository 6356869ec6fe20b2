#pragma once

// How a block's threads fill the stages of gemm/cp_async.cuh.

#include "mma/accumulators.cuh"
#include "mma/stage.cuh"

namespace cp_async {

/// Two factors in memory, of `rows` each, as one that takes kRun rows of each in turn.
template <class Index, int kRun, class First, class Second>
struct Partners {
  static constexpr bool kInMemory = true, kAlongRows = First::kAlongRows;
  static constexpr bool kIsWeight = First::kIsWeight, kReadOnce = First::kReadOnce;

  First first;
  Second second;
  Index rows;

  CUPOLA_DEVICE Located locate(Index batch, Index row, Index chunk) const {
    const Index run = quotient<Index>(row, kRun), own = row - (run + 1) / 2 * kRun;
    const Located a = first.locate(batch, own, chunk), b = second.locate(batch, own, chunk);
    const bool is_first = run % 2 == 0;
    return {is_first ? a.address : b.address,
            bool((own < rows) & (is_first ? a.is_inside : b.is_inside))};
  }
};

/// A thread's part in filling stages from a factor, which is a printed functor with either
///   Located locate(batch, row, chunk), if kInMemory, and the chunk is copied asynchronously; or
///   void compute(batch, row, chunk, values), which may do any scalar work.
/// kAlongRows says that neighbouring rows, not chunks, are neighbours in memory, and kReadOnce that
/// the data should leave the cache first. The rows are interleaved for kLaneColumns, of which 2
/// leaves them in order.
template <class Config, class T, class Factor, int kRows, int kLaneColumns = 2>
class Loader {
  using Index = typename Config::Index;
  static constexpr int kRowsAtOnce = Config::kThreads / kStepChunks;
  static_assert(kRowsAtOnce >= 16 && (kRowsAtOnce & (kRowsAtOnce - 1)) == 0 && kRows % 16 == 0);

 public:
  CUPOLA_DEVICE Loader(const Factor& factor, Index batch, Index first_row, Index rows,
                       Index first_chunk, Index chunks)
      : factor_(factor),
        batch_(batch),
        row_(first_row + interleave<kLaneColumns>(slot())),
        rows_(rows),
        chunk_(first_chunk + column()),
        chunks_(chunks) {}

  /// Works out the first step's addresses, which need not wait for the previous kernel.
  CUPOLA_DEVICE void prepare() const {
    if constexpr (Factor::kInMemory) {
#pragma unroll
      for (int i = 0; i < kRows; i += kRowsAtOnce) {
        const Located found = factor_.locate(batch_, row_at(i), chunk_);
        prepare_copy(found.is_inside + place_in_stage(slot(), column()), found.address);
      }
    }
  }

  using Started = Copies<(kRows + kRowsAtOnce - 1) / kRowsAtOnce>;

  /// Starts a step's copies, if the factor is in memory.
  CUPOLA_DEVICE Started start(Stage<kRows>& stage, Index step) const {
    Started copies;
    if constexpr (Factor::kInMemory) {
      const Index chunk = chunk_at(step);
#pragma unroll
      for (int i = 0; i < kRows; i += kRowsAtOnce) {
        if (i + kRowsAtOnce > kRows && i + slot() >= kRows) break;
        auto* const row = stage.at[i + slot()];
        const Located found = factor_.locate(batch_, row_at(i), chunk);
        const bool is_inside = is_in_depth(chunk) & (row_at(i) < rows_) & found.is_inside;
        if constexpr (Factor::kReadOnce) {
          copies.start_once(i / kRowsAtOnce, shared_address(row + column()),
                            swizzle() * kChunkBytes, found.address, is_inside);
        } else {
          copies.start(i / kRowsAtOnce, shared_address(row + (column() ^ swizzle())), found.address,
                       is_inside);
        }
      }
    }
    return copies;
  }

  /// Lands them, or else computes the step.
  CUPOLA_DEVICE void land(const Started& copies, Stage<kRows>& stage, Index step) const {
    if constexpr (Factor::kInMemory) {
      copies.land();
    } else {
      const Index chunk = chunk_at(step);
#pragma unroll
      for (int i = 0; i < kRows; i += kRowsAtOnce) {
        if (i + kRowsAtOnce > kRows && i + slot() >= kRows) break;
        // With no branch, the loads of several chunks go out together. Spare rows are never stored.
        Wide<T> values[kChunkElements<T>];
        factor_.compute(batch_, op::min<Index>(row_at(i), rows_ - 1),
                        is_in_depth(chunk) ? chunk : 0, values);
#pragma unroll
        for (auto& value : values) value = is_in_depth(chunk) ? value : 0;
        store_run(reinterpret_cast<T*>(stage.at[i + slot()] + (column() ^ swizzle())), values);
      }
    }
  }

  CUPOLA_DEVICE void fill(Stage<kRows>& stage, Index step) const {
    land(start(stage, step), stage, step);
  }

 private:
  CUPOLA_DEVICE Index row_at(int i) const { return row_ + interleave<kLaneColumns>(i); }
  CUPOLA_DEVICE Index chunk_at(Index step) const { return chunk_ + step * kStepChunks; }
  CUPOLA_DEVICE bool is_in_depth(Index chunk) const {
    return Config::kWholeSteps || chunk < chunks_;
  }
  static CUPOLA_DEVICE int swizzle() { return slot() % 8; }
  static CUPOLA_DEVICE int slot() {
    return Factor::kAlongRows ? threadIdx.x % kRowsAtOnce : threadIdx.x / kStepChunks;
  }
  static CUPOLA_DEVICE int column() {
    return Factor::kAlongRows ? threadIdx.x / kRowsAtOnce : threadIdx.x % kStepChunks;
  }

  const Factor& factor_;
  Index batch_, row_, rows_, chunk_, chunks_;
};

}  // namespace cp_async
