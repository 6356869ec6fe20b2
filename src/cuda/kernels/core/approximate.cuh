#pragma once

// Stand-ins for library functions, where the result is about to be rounded to 16 bits or to TF32.

#include "core/types.cuh"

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

/// To a relative error of 1e-6 for |x| up to 16, and of 1e-5 beyond. Under 2^-126 it gives zero.
CUPOLA_DEVICE f32 approximate_sigmoid(f32 x) {
  return approximate_reciprocal(1 + approximate_exp2(x * -1.44269504f));
}

/// The exact GELU to a relative error of 7e-6, as max(x, 0) - |x| Phi(-|x|). The polynomial is a
/// fit of log2 Phi(-t) on [0, 6], beyond which the second term is under 1e-8.
CUPOLA_DEVICE f32 approximate_gelu(f32 x) {
  constexpr f32 kFit[] = {-1.8348951e-06f, 6.15999234e-05f, -0.000930537179f, 0.00850793626f,
                          -0.053960152f,   -0.458464324f,   -1.15125108f,     -0.999995291f};
  const f32 t = fminf(fabsf(x), 6);
  f32 exponent = kFit[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) exponent = exponent * t + kFit[i];
#if CUPOLA_CAPABILITY >= 80
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
#else
  x = x < 0 ? 0 : x;
#endif
  return x - t * approximate_exp2(exponent);
}
