#pragma once

// Combining updates into a tensor, where several may meet at one element.

#include "core/copy.cuh"
#include "core/pdl.cuh"
#include "core/scalar.cuh"

namespace atomic {

/// Swaps the aligned word that holds the element, until no other thread has come between.
template <class T>
CUPOLA_DEVICE void update(T* to, Wide<T> value, Wide<T> (*combine)(Wide<T>, Wide<T>)) {
  using Word = Choose<sizeof(T) == 8, u64, u32>;
  const u64 address = reinterpret_cast<u64>(to), offset = address % sizeof(Word);
  auto* word = reinterpret_cast<Word*>(address - offset);
  for (Word seen = *word;;) {
    T element;
    Word next = seen >> 8 * offset;
    memcpy(&element, &next, sizeof(T));
    element = narrow<T>(combine(widen(element), value));
    memcpy(&next, &element, sizeof(T));
    next = seen ^ (next ^ seen >> 8 * offset) << 8 * offset;
    const Word found = atomicCAS(word, seen, next);
    if (found == seen) return;
    seen = found;
  }
}

template <class T>
CUPOLA_DEVICE void add(T* to, Wide<T> value) {
  if constexpr (is_same<T, i64>) {
    atomicAdd(reinterpret_cast<u64*>(to), u64(value));
  } else if constexpr (sizeof(T) >= 4) {
    atomicAdd(to, value);
  } else {
    update(to, value, op::add);
  }
}
template <class T>
CUPOLA_DEVICE void mul(T* to, Wide<T> value) {
  update(to, value, op::mul);
}

/// Makes the element the larger of itself and `value`, or else the smaller. It was `seen` at some
/// time, and has only moved on since, so most updates need no atomic at all.
template <bool Larger, class T>
CUPOLA_DEVICE void extreme(T* to, Wide<T> value, Wide<T> seen) {
  constexpr Wide<T> (*kCombine)(Wide<T>, Wide<T>) = Larger ? op::max<Wide<T>> : op::min<Wide<T>>;
  using Signed = Choose<sizeof(Wide<T>) == 8, i64, i32>;
  using Unsigned = Choose<sizeof(Wide<T>) == 8, u64, u32>;
  if (seen != seen || (Larger ? value < seen : value > seen)) return;
  Signed bits = 0, seen_bits = 0;
  memcpy(&bits, &value, sizeof(value));
  memcpy(&seen_bits, &seen, sizeof(seen));
  if (bits == seen_bits) return;
  if constexpr (sizeof(T) < 4) {
    update(to, value, kCombine);
  } else {
    // Floats lie in the order of their bits, but the negative ones backwards. So either end of that
    // order is a NaN.
    if (value != value) bits = Signed(~Unsigned{0} >> Larger);
    if (is_float<T> && bits < 0) {
      auto* word = reinterpret_cast<Unsigned*>(to);
      Larger ? atomicMin(word, Unsigned(bits)) : atomicMax(word, Unsigned(bits));
    } else {
      auto* word = reinterpret_cast<Signed*>(to);
      Larger ? atomicMax(word, bits) : atomicMin(word, bits);
    }
  }
}

template <class T>
CUPOLA_DEVICE void min(T* to, Wide<T> value) {
  extreme<false>(to, value, widen(*to));
}
template <class T>
CUPOLA_DEVICE void max(T* to, Wide<T> value) {
  extreme<true>(to, value, widen(*to));
}

// The same for an aligned run of elements.

template <class T, int N>
CUPOLA_DEVICE void add(T* to, const Wide<T> (&values)[N]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (is_same<T, f32> && N % 4 == 0) {
    CUPOLA_UNROLL for (int i = 0; i < N; i += 4) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to + i)),
          "f"(values[i]), "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3])
          : "memory");
    }
  } else if constexpr (is_same<T, f32> && N == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(values[0]), "f"(values[1])
                 : "memory");
  } else
#endif
  {
    CUPOLA_UNROLL for (int i = 0; i < N; ++i) add(to + i, values[i]);
  }
}
template <class T, int N>
CUPOLA_DEVICE void mul(T* to, const Wide<T> (&values)[N]) {
  CUPOLA_UNROLL for (int i = 0; i < N; ++i) mul(to + i, values[i]);
}
template <class T, int N>
CUPOLA_DEVICE void min(T* to, const Wide<T> (&values)[N]) {
  const Run<T, N> seen = load_run<N>(to);
  CUPOLA_UNROLL for (int i = 0; i < N; ++i) extreme<false>(to + i, values[i], widen(seen.at[i]));
}
template <class T, int N>
CUPOLA_DEVICE void max(T* to, const Wide<T> (&values)[N]) {
  const Run<T, N> seen = load_run<N>(to);
  CUPOLA_UNROLL for (int i = 0; i < N; ++i) extreme<true>(to + i, values[i], widen(seen.at[i]));
}

}  // namespace atomic

/// Many updates that are added to a few integers, as a histogram's are. A block sums its share in
/// shared memory first. `update` is a printed functor that adds one to its `out0`.
template <class C, class Update>
CUPOLA_DEVICE void tally(Update update, i64 count) {
  __shared__ i32 sums[C::kPlaces];
  for (int i = threadIdx.x; i < C::kPlaces; i += C::kThreads) sums[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  i32* const to = update.out0;
  update.out0 = sums;
#pragma unroll 4
  for (i64 i = blockIdx.x * C::kThreads + threadIdx.x; i < count; i += gridDim.x * C::kThreads) {
    update(i);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < C::kPlaces; i += C::kThreads) {
    if (sums[i] != 0) atomicAdd(to + i, sums[i]);
  }
}

/// A block makes C::kLines of the result's `lines` in shared memory, and stores them. Each starts
/// as the one value of `base`, and takes `count` updates. `update` is as for tally().
template <class C, class Base, class Update>
CUPOLA_DEVICE void scatter_in_lines(const Base& base, Update update, typename C::Index lines,
                                    typename C::Index count) {
  using T = typename C::Element;
  using Index = typename C::Index;
  constexpr int kRun = kChunkElements<T>;
  const Index first = Index(blockIdx.x) * C::kLines, own = op::min<Index>(C::kLines, lines - first);
  // The lines lie in `held` from `begin` to `end`, aligned as they are in the result.
  T* const held = dynamic_shared<typename C::Shared>().elements;
  const int begin = first * C::kPlaces % kRun, end = begin + own * C::kPlaces;
  const Index origin = first * C::kPlaces - begin;
  Wide<T> value[1];
  base.compute(0, 0, 0, value);
  for (int i = threadIdx.x; i < end; i += C::kThreads) held[i] = narrow<T>(value[0]);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  T* const to = update.out0 + origin;
  update.out0 = held - origin;
#pragma unroll 4
  for (Index i = threadIdx.x; i < own * count; i += C::kThreads) update(first * count + i);
  __syncthreads();
  for (int i = threadIdx.x * kRun; i < end; i += C::kThreads * kRun) {
    if (i >= begin && i + kRun <= end) {
      *reinterpret_cast<uint4*>(to + i) = *reinterpret_cast<const uint4*>(held + i);
    } else {
      for (int j = max(i, begin); j < min(i + kRun, end); ++j) to[j] = held[j];
    }
  }
}

/// Applies `updates`, [outer, count, inner], to `to`, [outer, places, inner]. `order` sorts the
/// `count` by their `positions`, of which a negative one is out of range. The thread of an
/// element's first update applies them all. It has a run of C::kWidth, and `inner` counts those.
template <class C, class T, class Index, class Combine>
CUPOLA_DEVICE void scatter_in_order(const i64* positions, const i64* order, const T* updates, T* to,
                                    i32* fault, Index outer, Index count, Index places, Index inner,
                                    Combine combine) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (thread >= outer * count * inner) return;
  const Index line = quotient(thread, inner), run = thread - line * inner;
  const Index slab = quotient(line, count);
  Index i = line - slab * count;
  const i64 position = positions[order[i]];
  if (position < 0) *fault = 1;
  if (position < 0 || (i > 0 && positions[order[i - 1]] == position)) return;

  to += ((i64(slab) * places + position) * inner + run) * C::kWidth;
  Wide<T> elements[C::kWidth];
  load_widened(elements, to, true);
  for (; i < count && positions[order[i]] == position; ++i) {
    const Run<T, C::kWidth> next =
        load_run<C::kWidth>(updates + ((i64(slab) * count + order[i]) * inner + run) * C::kWidth);
    CUPOLA_UNROLL for (int lane = 0; lane < C::kWidth; ++lane) {
      elements[lane] = combine(elements[lane], widen(next.at[lane]));
    }
  }
  store_run(to, elements);
}
