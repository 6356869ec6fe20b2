#pragma once

// The positions of a mask's true elements, in order. A block takes a tile of the mask.

#include "core/scalar.cuh"
#include "sort/keys.cuh"

/// `mask` computes runs of C::kWidth, and is false past its end. `running` counts the true elements
/// up to the end of each tile, and is not read if there is just one. `result` gets their number,
/// and then their positions.
template <class C, class Mask>
CUPOLA_DEVICE void compact(const Mask& mask, const i64* running, i64* result) {
  constexpr int kItems = C::kTile / C::kThreads, kWarps = C::kThreads / 32;
  __shared__ __align__(16) u8 flags[C::kTile];
  __shared__ u16 kept[C::kTile];
  __shared__ u32 in_warps[kWarps];
  const auto first = typename C::Index(blockIdx.x) * C::kTile;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const i64 before_tile = blockIdx.x > 0 ? running[blockIdx.x - 1] : 0;
  u8 runs[kItems / C::kWidth][C::kWidth];
  CUPOLA_UNROLL for (int i = 0; i < kItems / C::kWidth; ++i) {
    mask.compute(0, 0, first / C::kWidth + i * C::kThreads + threadIdx.x, runs[i]);
  }
  CUPOLA_UNROLL for (int i = 0; i < kItems / C::kWidth; ++i) {
    store_run(flags + (i * C::kThreads + threadIdx.x) * C::kWidth, runs[i]);
  }
  __syncthreads();

  // From here on, a thread has adjacent elements: each as a bit.
  const auto words = load_run<kItems / 4>(reinterpret_cast<u32*>(flags + threadIdx.x * kItems));
  u32 own = 0;
  CUPOLA_UNROLL for (int i = 0; i < kItems / 4; ++i) own |= words.at[i] * 0x10204080 >> 28 << 4 * i;
  const u32 through = running_sum(u32(__popc(own)));
  if (lane() == 31) in_warps[threadIdx.x / 32] = through;
  __syncthreads();

  u32 slot = through - __popc(own), in_tile = 0;
  CUPOLA_UNROLL for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / 32) slot += in_warps[warp];
    in_tile += in_warps[warp];
  }
  for (; own != 0; own &= own - 1) kept[slot++] = threadIdx.x * kItems + __ffs(own) - 1;
  __syncthreads();

  for (u32 i = threadIdx.x; i < in_tile; i += C::kThreads) {
    result[1 + before_tile + i] = i64(first) + kept[i];
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) result[0] = before_tile + in_tile;
}
