#pragma once

// Bisection in sorted rows. It probes what eager probes, so the two agree even on a row that has a
// NaN, or is not sorted.

#include "core/pdl.cuh"
#include "core/scalar.cuh"

/// The `size` places from `low` on, among which a value's place lies.
template <class Index>
struct Interval {
  Index low, size;

  CUPOLA_DEVICE Index middle() const { return low + (size >> 1); }
  /// The half above the middle, or the one below it.
  CUPOLA_DEVICE Interval half(bool above) const {
    const Index below = size >> 1;
    return above && size > 0 ? Interval{low + below + 1, size - below - 1} : Interval{low, below};
  }
};

/// The first `Levels` steps of every search in one row, as a heap in shared memory. In the row
/// itself, the probes of such a step would all fall into one bank.
template <int Levels, class T, class Index>
struct Heap {
  static constexpr int kLeaves = 1 << Levels;
  Wide<T> probes[kLeaves];
  Interval<Index> intervals[2 * kLeaves];

  CUPOLA_DEVICE void fill(const T* row, Index length) {
    if (threadIdx.x == 0) intervals[1] = {0, length};
    for (int first = 2; first <= kLeaves; first *= 2) {
      __syncthreads();
      for (int node = first + threadIdx.x; node < 2 * first; node += blockDim.x) {
        intervals[node] = intervals[node / 2].half(node % 2);
      }
    }
    wait_for_previous_kernel();
    for (int node = threadIdx.x + 1; node < kLeaves; node += blockDim.x) {
      probes[node] = load_widened(row + intervals[node].middle(), intervals[node].size > 0);
    }
    __syncthreads();
  }
};

/// Each thread places Config::kItems values at a time, so that their probes overlap. `each` values
/// in turn share a row. If all do, the first Config::kLevels steps may go through a heap.
template <class C, class Index, class T>
CUPOLA_DEVICE void search(const T* rows, const T* values, typename C::Result* to, Index length,
                          Index count, Index each) {
  constexpr int kTile = C::kThreads * C::kItems;
  __shared__ Heap<C::kLevels, T, Index> heap;
  const auto is_above = [](Wide<T> value, Wide<T> probe) {
    return C::kRight ? !(probe > value) : !(probe >= value);
  };
  C::kLevels > 0 ? heap.fill(rows, length) : wait_for_previous_kernel();
  let_next_kernel_start();

  for (Index start = Index(blockIdx.x) * kTile + threadIdx.x; start < count;
       start += Index(gridDim.x) * kTile) {
    Wide<T> own[C::kItems];
    const T* row[C::kItems];
    Interval<Index> intervals[C::kItems];
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) {
      const Index at = min(start + i * C::kThreads, count - 1);
      own[i] = widen(values[at]);
      row[i] = C::kOneRow ? rows : rows + i64(at / each) * length;
    }
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) {
      int node = 1;
#pragma unroll
      for (int level = 0; level < C::kLevels; ++level) {
        node = 2 * node + is_above(own[i], heap.probes[node]);
      }
      intervals[i] = C::kLevels > 0 ? heap.intervals[node] : Interval<Index>{0, length};
    }
    for (Index longest = length >> C::kLevels; longest > 0; longest >>= 1) {
#pragma unroll
      for (int i = 0; i < C::kItems; ++i) {
        const T probe = row[i][intervals[i].size > 0 ? intervals[i].middle() : 0];
        intervals[i] = intervals[i].half(is_above(own[i], widen(probe)));
      }
    }
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) {
      if (start + i * C::kThreads < count) to[start + i * C::kThreads] = intervals[i].low;
    }
  }
}
