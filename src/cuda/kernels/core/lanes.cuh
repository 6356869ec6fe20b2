#pragma once

// What adjacent lanes of a warp work out together.

#include "core/types.cuh"

/// The sum over kLanes adjacent lanes, in each of them. The whole warp must call it.
template <int kLanes, class T>
CUPOLA_DEVICE T sum_of_lanes(T value) {
#pragma unroll
  for (int apart = 1; apart < kLanes; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

/// The least power of two that is `least` or more, as a team of lanes must be.
__device__ constexpr int power_of_two_from(int least) {
  return least <= 1 ? 1 : 2 * power_of_two_from((least + 1) / 2);
}
