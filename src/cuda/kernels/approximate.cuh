#pragma once

// Single instructions that stand in for library functions, where the result is about to be rounded
// to 16 bits or to TF32.

#include "types.cuh"

/// 2^x to within 2 ulp, with subnormal results flushed to zero.
CUPOLA_DEVICE f32 approximate_exp2(f32 x) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

/// 1 / x to within 1 ulp, with subnormals flushed to zero.
CUPOLA_DEVICE f32 approximate_reciprocal(f32 x) {
  f32 reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}
