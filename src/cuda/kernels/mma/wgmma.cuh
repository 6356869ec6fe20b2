#pragma once

// A warpgroup's tensor-core product, on sm_90a: C[64, N] += A[64, K] B[N, K]^T, with K two chunks
// long. It reads shared memory itself while the threads go on, and leaves each warp's 16 rows in
// mma's layout. The instruction names every accumulator, so the one for a kernel's N is printed.

#include "mma/atoms.cuh"

constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;

/// An operand whose swizzled rows are kRowBytes long, with kGroupBytes from each eight to the next.
/// Adding n moves it on by n chunks. The swizzle has been seen to depend on the address alone, so
/// it may start at any row; PTX does not promise that, and the tests of convolutions watch over it.
/// A transposed operand that is wider than a row is in panels, kPanelBytes apart.
template <int kRowBytes, int kGroupBytes = 8 * kRowBytes, int kPanelBytes = kGroupBytes>
CUPOLA_DEVICE u64 describe_matrix(SharedAddress start) {
  constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  constexpr u64 kGroup = kGroupBytes / kChunkBytes, kPanel = kPanelBytes / kChunkBytes;
  return (start & 0x3ffff) / kChunkBytes | kPanel << 16 | kGroup << 32 | kSwizzle << 62;
}

/// Orders this thread's writes to shared memory before a product's reads, given a barrier too.
CUPOLA_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Keeps the compiler from moving any use of the sums across this point.
template <class Sum, int N>
CUPOLA_DEVICE void pin(AccumulatorOf<Sum> (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {  // A long range-for may stay rolled, and the sums go to memory.
    Sum(&c)[2][2] = sums[i].at;
    if constexpr (is_float<Sum>) {
      asm volatile("" : "+f"(c[0][0]), "+f"(c[0][1]), "+f"(c[1][0]), "+f"(c[1][1])::"memory");
    } else {
      asm volatile("" : "+r"(c[0][0]), "+r"(c[0][1]), "+r"(c[1][0]), "+r"(c[1][1])::"memory");
    }
  }
}

template <int N>
CUPOLA_DEVICE void pin(FragmentA (&fragments)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    u32(&words)[4] = fragments[i].at;
    asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
  }
}

/// Makes one group of the products that `start` starts.
template <class Sums, class Function>
CUPOLA_DEVICE void start_wgmmas(Sums& sums, Function start) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the latest kPending groups.
template <int kPending, class Sums>
CUPOLA_DEVICE void wait_for_wgmmas(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}

/// For an atom that promotes: adds the product of one step to kColumns of the `sums`, and waits for
/// it. The step takes a pair of chunks at every kStride-th of kChunks. Config has a wgmma() of that
/// width, and a first_wgmma() that overwrites. Other warpgroups keep the tensor cores busy.
template <class Config, int kColumns, int kChunks, int kStride = 2>
CUPOLA_DEVICE void add_promoted(Accumulator* sums, u64 left, u64 right) {
  Accumulator part[kColumns / kMmaColumns];
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  Config::first_wgmma(part, left, right);
#pragma unroll
  for (int chunk = kStride; chunk < kChunks; chunk += kStride)
    Config::wgmma(part, left + chunk, right + chunk);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  wait_for_wgmmas<0>(part);
#pragma unroll
  for (int i = 0; i < kColumns / kMmaColumns; ++i) promote(sums[i], part[i]);
  pin(*reinterpret_cast<decltype(part)*>(sums));  // The next part needs these registers.
}
