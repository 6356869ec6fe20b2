#pragma once

// Rows that wait in shared memory between sweeps. A thread reads back only what it put there
// itself, so there is no barrier.

#include "core/copy.cuh"
#include "core/scalar.cuh"

/// The runs of one load, at each of a thread's columns.
template <class Team, class T, int N>
struct Stash {
  Run<T, N>* own;

  /// Starts copying an aligned run.
  CUPOLA_DEVICE void fetch(u32 column, const T* from, bool inside) const {
#if CUPOLA_CAPABILITY >= 80
    if constexpr (sizeof(Run<T, N>) == kChunkBytes) {
      return copy_async(shared_address(at(column)), from, inside);
    }
#endif
    *at(column) = load_run<N>(or_zeros(from, inside));
  }

  CUPOLA_DEVICE void put(u32 column, const Wide<T> (&values)[N]) const {
    store_run(at(column)->at, values);
  }
  CUPOLA_DEVICE void put(u32 column, Wide<T> value) const { at(column)->at[0] = narrow<T>(value); }

  CUPOLA_DEVICE void get(u32 column, Wide<T> (&values)[N]) const {
    load_widened(values, at(column)->at, true);
  }
  CUPOLA_DEVICE void get(u32 column, Wide<T>& value) const { value = widen(at(column)->at[0]); }

 private:
  CUPOLA_DEVICE Run<T, N>* at(u32 column) const {
    return own + column / (Team::kSize * Team::kBlocks) * Team::kThreads;
  }
};

/// Hands out the block's dynamic shared memory.
template <class Team>
struct Stashes {
  u8* next = &dynamic_shared<u8>();

  template <class T, int N>
  CUPOLA_DEVICE Stash<Team, T, N> take(int steps) {
    auto* runs = reinterpret_cast<Run<T, N>*>(next);
    next += sizeof(Run<T, N>) * steps * Team::kThreads;
    return {runs + threadIdx.x};
  }

  /// For all that this thread has fetched.
  static CUPOLA_DEVICE void wait() {
#if CUPOLA_CAPABILITY >= 80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }
};
