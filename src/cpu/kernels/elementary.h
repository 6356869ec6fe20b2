#pragma once

// Elementary functions. The float forms have no branch or call, so that loops over them vectorise,
// and are within 3 ulp.

#include <bit>
#include <cmath>
#include <cstdint>

#include "cpu/kernels/kernels.h"

namespace cupola::cpu::CUPOLA_ISA::elementary {

inline double exp(double x) { return std::exp(x); }
inline double tanh(double x) { return std::tanh(x); }
inline double erf(double x) { return std::erf(x); }

/// The coefficients start from the constant.
template <class... Floats>
float polynomial(float x, float first, Floats... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + x * polynomial(x, rest...);
  }
}

inline float power_of_two(int32_t exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

/// e^x = 2^exponent * (1 + excess).
struct Exponential {
  int32_t exponent;
  float excess;
};

/// For |x| < 128, or NaN.
inline Exponential exponential(float x) {
  // Adding this rounds to an integer, and leaves it in the low bits.
  constexpr float kShift = 0x1.8p23F;
  // ln 2 in two parts, of which the first is short enough that its multiples are exact.
  constexpr float kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
  const float shifted = x * 1.44269504F + kShift, whole = shifted - kShift;
  const float r = x - whole * kLn2High - whole * kLn2Low;
  return {static_cast<int32_t>(std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(kShift)),
          r + r * r * polynomial(r, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040)};
}

inline float exp(float x) {
  const auto [exponent, excess] = exponential(std::abs(x) > 104 ? std::copysign(104.F, x) : x);
  // Scaling twice reaches the subnormals and infinity.
  const int32_t half = exponent >> 1;
  return (1 + excess) * power_of_two(half) * power_of_two(exponent - half);
}

inline float tanh(float x) {
  const float magnitude = std::abs(x);
  const auto [exponent, excess] = exponential(magnitude > 10 ? 20 : 2 * magnitude);
  const float scale = power_of_two(exponent), expm1 = scale * excess + (scale - 1);
  return std::copysign(expm1 / (expm1 + 2), x);
}

/// From least-squares fits at Chebyshev nodes: of erf(x) / x up to 1, and of log(erfc(x)) from
/// there to 4, where erf rounds to 1.
inline float erf(float x) {
  const float magnitude = std::abs(x), beyond = magnitude > 4 ? 3 : magnitude - 1;
  const float near =
      x + x * polynomial(x * x, 0.128379167F, -0.37612626F, 0.112835974F, -0.0268543288F,
                         0.00518931216F, -0.000801885501F, 7.88249672e-05F);
  const auto [exponent, excess] =
      exponential(polynomial(beyond, -1.84960556F, -2.63896179F, -0.843177557F, -0.0412681065F,
                             0.00951792859F, -0.00157600082F, 0.000128415108F));
  const float far = 1 - (1 + excess) * power_of_two(exponent);
  return magnitude < 1 ? near : std::copysign(far, x);
}

}  // namespace cupola::cpu::CUPOLA_ISA::elementary
