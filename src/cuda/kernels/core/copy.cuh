#pragma once

// Shared memory, and copies into it that overlap other work. A copy is started, and then landed,
// waited for and followed by a barrier. From sm_80 on it is a cp.async, for which landing is
// nothing. On sm_75 starting loads it into registers, landing stores those, and waiting is nothing.

#include "core/types.cuh"

/// The unit of a copy, and the length of a row of the matrices that ldmatrix reads.
constexpr int kChunkBytes = 16;
template <class T>
constexpr int kChunkElements = kChunkBytes / sizeof(T);

/// A place in the block's shared memory, in bytes.
using SharedAddress = u32;

CUPOLA_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// The block's dynamic shared memory. A template's Layout is its Config::Shared, which the host
/// prints. Whole warps must call this.
template <class Layout>
CUPOLA_DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
#if __CUDA_ARCH__ >= 900
  // The address holds the block's place in its cluster, a slow register that each use would read.
  const SharedAddress start = __shfl_sync(~0u, shared_address(dynamic_shared_bytes), 0);
  return *static_cast<Layout*>(__cvta_shared_to_generic(start));
#else
  return *reinterpret_cast<Layout*>(dynamic_shared_bytes);
#endif
}

/// The arrays that a kernel needs last. A layout may put them over its early ones, and a barrier
/// must then come between the two uses.
template <class Layout>
CUPOLA_DEVICE auto& late(Layout& shared) {
  if constexpr (requires { typename Layout::Late; }) {
    return reinterpret_cast<typename Layout::Late&>(shared);
  } else {
    return shared;
  }
}

#if CUPOLA_CAPABILITY >= 80

/// Starts copying one aligned chunk. Unless `is_inside`, it writes zeros and reads nothing, so
/// `from` may then point anywhere.
CUPOLA_DEVICE void copy_async(SharedAddress to, const void* from, bool is_inside = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_inside ? kChunkBytes : 0)
               : "memory");
}

/// The same, to `to ^ swizzle`, for data that should leave the L2 cache before anything else.
///
/// `swizzle` must differ between a warp's lanes, and the xor must stay in here. If the address is a
/// sum with a uniform term, the assembler of CUDA 13.0 emits an illegal instruction for this copy.
CUPOLA_DEVICE void copy_async_once(SharedAddress to, u32 swizzle, const void* from,
                                   bool is_inside) {
  asm volatile(
      "{.reg .b32 to; .reg .b64 policy; xor.b32 to, %0, %1;"
      " createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.cg.shared.global.L2::cache_hint [to], [%2], 16, %3, policy;}" ::"r"(to),
      "r"(swizzle), "l"(from), "r"(is_inside ? kChunkBytes : 0)
      : "memory");
}

/// Makes a group of the copies that this thread has started since the last. It may be empty.
CUPOLA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the latest kPending of this thread's groups. Other threads see the data only
/// after a barrier.
template <int kPending = 0>
CUPOLA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Up to kChunks of a thread's copies, which have constant numbers and are landed together. Their
/// places in shared memory must be free when they start, unless kCopiesAreHeld.
template <int kChunks>
struct Copies {
  CUPOLA_DEVICE void start(int, SharedAddress to, const void* from, bool is_inside = true) {
    copy_async(to, from, is_inside);
  }
  CUPOLA_DEVICE void start_once(int, SharedAddress to, u32 swizzle, const void* from,
                                bool is_inside) {
    copy_async_once(to, swizzle, from, is_inside);
  }
  CUPOLA_DEVICE void land() const {}
};

#else

CUPOLA_DEVICE void commit_copies() {}
template <int kPending = 0>
CUPOLA_DEVICE void wait_for_copies() {}

template <int kChunks>
class Copies {
 public:
  CUPOLA_DEVICE void start(int number, SharedAddress to, const void* from, bool is_inside = true) {
    Held& held = held_[number] = {{}, to, true};
    auto& [x, y, z, w] = held.words;
    asm volatile(
        "{.reg .pred inside; setp.ne.b32 inside, %5, 0;"
        " @inside ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(x), "+r"(y), "+r"(z), "+r"(w)
        : "l"(from), "r"(u32{is_inside})
        : "memory");
  }
  CUPOLA_DEVICE void start_once(int number, SharedAddress to, u32 swizzle, const void* from,
                                bool is_inside) {
    start(number, to ^ swizzle, from, is_inside);
  }
  CUPOLA_DEVICE void land() const {
#pragma unroll
    for (const auto& [words, to, is_started] : held_) {
      if (!is_started) continue;
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
                   "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
  }

 private:
  struct Held {
    u32 words[4];
    SharedAddress to;
    bool is_started;
  };

  Held held_[kChunks] = {};
};

/// A lone copy lands at once, so nothing overlaps it.
CUPOLA_DEVICE void copy_async(SharedAddress to, const void* from, bool is_inside = true) {
  Copies<1> copy;
  copy.start(0, to, from, is_inside);
  copy.land();
}

#endif

/// Starts to bring whole aligned chunks into the L2 cache, on sm_90 and later.
CUPOLA_DEVICE void prefetch_bytes(const void* from, u32 bytes) {
#if CUPOLA_CAPABILITY >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

/// Whether copies stay in registers until they are landed.
constexpr bool kCopiesAreHeld = CUPOLA_CAPABILITY < 80;

/// Where a chunk of a factor is in memory. If it is not inside, it is zeros.
struct Located {
  const void* address;
  bool is_inside;
};

/// A value that the assembler must keep from here on, rather than work it out again later, when
/// the time counts. Whole warps must call this.
template <class T>
CUPOLA_DEVICE T kept(T value) {
  return __shfl_sync(~0u, value, threadIdx.x);
}

/// Has a copy's addresses worked out by this point. The assembler would sink that arithmetic below
/// wait_for_previous_kernel(), where nothing hides it, were it not for a store that never happens.
CUPOLA_DEVICE void prepare_copy(SharedAddress to, const void* from) {
  asm volatile("{.reg .pred odd; setp.eq.u64 odd, %1, 1; @odd st.global.u32 [%1], %0;}" ::"r"(to),
               "l"(from)
               : "memory");
}
