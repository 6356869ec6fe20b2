#pragma once

// Blocks of a cluster writing to each other's shared memory. Needs sm_90 or later.

#include "copy.cuh"

/// Counts the bytes that arrive in a block's shared memory. It is used once.
struct alignas(16) Mailbox {
  u64 barrier;

  /// One thread calls this, and the cluster must meet before any block sends.
  CUPOLA_DEVICE void expect(u32 bytes) {
    const SharedAddress self = shared_address(this);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(self) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(self), "r"(bytes)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  /// Writes four floats at `to` in the block `rank`, and counts them in its mailbox.
  CUPOLA_DEVICE void send(u32 rank, SharedAddress to, const f32 (&values)[4]) const {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
        "[%1];" ::"r"(in_block(to, rank)),
        "r"(in_block(shared_address(this), rank)), "f"(values[0]), "f"(values[1]), "f"(values[2]),
        "f"(values[3])
        : "memory");
  }

  /// Returns once all the bytes are in. It traps rather than hangs.
  CUPOLA_DEVICE void wait() const {
    for (u32 tries = 0, done = 0; !done; ++tries) {
      if (tries == 1 << 24) __trap();
      asm volatile(
          "{.reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;"
          " selp.u32 %0, 1, 0, done;}"
          : "=r"(done)
          : "r"(shared_address(this))
          : "memory");
    }
  }

 private:
  static CUPOLA_DEVICE u32 in_block(SharedAddress address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }
};

/// The two halves of a meeting of all the cluster's threads. Work may go between them.
CUPOLA_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
CUPOLA_DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
