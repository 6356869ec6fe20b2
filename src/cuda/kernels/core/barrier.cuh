#pragma once

// Ways for threads, copies and the blocks of a cluster to wait for each other. All but the
// first three need sm_90 or later.

#include "core/copy.cuh"

/// One of the block's 16 numbered barriers, for kThreads in all. Some may arrive and not wait.
template <int kThreads>
CUPOLA_DEVICE void wait_at(u32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}
template <int kThreads>
CUPOLA_DEVICE void arrive_at(u32 number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

/// A barrier for the block's first kThreads threads, whatever the others do.
template <int kThreads>
CUPOLA_DEVICE void meet_in_block() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// The two halves of a meeting of all the cluster's threads. Work may go between them.
CUPOLA_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
CUPOLA_DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/// Both halves. What a thread has written before it, all the cluster's threads see after it.
CUPOLA_DEVICE void meet_in_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// The same place in the shared memory of the cluster's block `rank`, which has such memory only
/// once the cluster has met.
template <class T>
CUPOLA_DEVICE T* in_block(u32 rank, T* own) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(own), "r"(rank));
  return remote;
}

/// True in one lane. The whole warp must call it.
CUPOLA_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, ~0; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

/// In shared memory. A phase ends when all its arrivals and all the bytes that they expect are in.
struct Barrier {
  u64 state;

  /// To be followed by publish(), and a meeting of all who will use it.
  CUPOLA_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  static CUPOLA_DEVICE void publish() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::
                     : "memory");
  }

  CUPOLA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// At this barrier's counterpart in the cluster's block `rank`.
  CUPOLA_DEVICE void arrive_in_block(u32 rank) {
    asm volatile(
        "{.reg .b32 to; mapa.shared::cluster.u32 to, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [to];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  /// Once the cp.asyncs that this thread has started are in. It does not wait for that.
  CUPOLA_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  CUPOLA_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Returns once phase number `phase` has ended. It traps rather than hangs, so the phase must not
  /// depend on the previous kernel unless this thread has waited for that.
  CUPOLA_DEVICE void wait(u32 phase = 0) const {
    asm volatile(
        "{.reg .pred go; .reg .u32 tries; mov.u32 tries, 0;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 go, [%0], %1; @go bra done;\n"
        "add.u32 tries, tries, 1; setp.lt.u32 go, tries, 0x1000000; @go bra again; trap;\n"
        "done:}" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

  CUPOLA_DEVICE SharedAddress address() const { return shared_address(this); }
};

/// A place in the shared memory of the cluster's block `rank`, and a barrier there.
struct Remote {
  u32 place, barrier;

  static CUPOLA_DEVICE Remote in_block(u32 rank, const void* own_place, const Barrier& own) {
    const auto map = [rank](SharedAddress address) {
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
      return address;
    };
    return {map(shared_address(own_place)), map(own.address())};
  }

  /// Writes four words `offset` bytes on, and counts them in the barrier.
  template <class T>
  CUPOLA_DEVICE void send(u32 offset, const Run<T, 4>& values) const {
    const auto [words] = __builtin_bit_cast(Run<u32, 4>, values);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
        "[%1];" ::"r"(place + offset),
        "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
};
