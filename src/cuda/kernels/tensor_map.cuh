#pragma once

// Hopper's copy engine (TMA), which brings a box of a tensor to shared memory. It strides,
// swizzles, fills what lies outside with zeros, and rounds float32 to the nearest TF32.

#include "barrier.cuh"

/// A kernel's __grid_constant__ parameter, as driver/tensor_map.h encodes it. One thread starts a
/// copy, giving the box's corner with the innermost axis first; `landed` counts the bytes.
struct alignas(64) TensorMap {
  u64 opaque[16];

  CUPOLA_DEVICE void prefetch() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory");
  }

  CUPOLA_DEVICE void copy(SharedAddress to, const int (&at)[4], const Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
        "[%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
        "l"(this), "r"(landed.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
        : "memory");
  }

  /// With kReadOnce, the data leaves the L2 cache before anything else.
  template <bool kReadOnce>
  CUPOLA_DEVICE void copy(SharedAddress to, const int (&at)[5], const Barrier& landed) const {
    u64 policy;
    if constexpr (kReadOnce) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
        "hint "
        "[%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(to),
        "l"(this), "r"(landed.address()), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]),
        "r"(at[3]), "r"(at[4])
        : "memory");
  }
};
