#pragma once

// Programmatic dependent launch: a kernel starts while the one before it still runs.

#include "core/types.cuh"

/// Returns once the previous kernel has finished and its writes are visible. As that one waited
/// in turn, so have all earlier ones, which is what makes reuse of the arena safe.
CUPOLA_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may be scheduled once every block has called this or exited.
CUPOLA_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// When a template lets the next kernel start. Early, that one has longer to fetch its weights, but
/// its blocks take whatever room there is, and may so crowd onto a few multiprocessors. Only timing
/// the whole graph tells which is best, so this is an argument, and needs no compiling.
struct Trigger {
  enum Point { kAfterWait, kAfterLoad, kAfterMath, kOnEntry };
  int chosen;

  /// A kernel makes its trigger first of all.
  CUPOLA_DEVICE explicit Trigger(int point) : chosen(point) { reach(kOnEntry); }

  CUPOLA_DEVICE void reach(Point point) const {
    if (point == chosen) let_next_kernel_start();
  }
};
