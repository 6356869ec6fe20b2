#pragma once

// What each scalar op of docs/ir.md does to one element. No operand has undefined behaviour.

#include <cmath>
#include <concepts>
#include <limits>
#include <numbers>

#include "cpu/kernels/elementary.h"

namespace cupola::cpu::CUPOLA_ISA {

// clang-format off
/// name, typing, and its value for operands `a` and `b` of type T. `cast` and `where` mix types,
/// so they have loops of their own.
#define CUPOLA_CPU_SCALAR_OPS(X) \
  X(copy,    any,       a) \
  X(neg,     any,       -wrapping(a)) \
  X(abs,     any,       magnitude(a)) \
  X(sqrt,    floating,  std::sqrt(a)) \
  X(rsqrt,   floating,  1 / std::sqrt(a)) \
  X(exp,     floating,  elementary::exp(a)) \
  X(expm1,   floating,  std::expm1(a)) \
  X(log,     floating,  std::log(a)) \
  X(log1p,   floating,  std::log1p(a)) \
  X(sin,     floating,  std::sin(a)) \
  X(cos,     floating,  std::cos(a)) \
  X(tan,     floating,  std::tan(a)) \
  X(asin,    floating,  std::asin(a)) \
  X(acos,    floating,  std::acos(a)) \
  X(atan,    floating,  std::atan(a)) \
  X(sinh,    floating,  std::sinh(a)) \
  X(cosh,    floating,  std::cosh(a)) \
  X(asinh,   floating,  std::asinh(a)) \
  X(acosh,   floating,  std::acosh(a)) \
  X(atanh,   floating,  std::atanh(a)) \
  X(erfc,    floating,  std::erfc(a)) \
  X(exp2,    floating,  std::exp2(a)) \
  X(log2,    floating,  std::log2(a)) \
  X(log10,   floating,  std::log10(a)) \
  X(tanh,    floating,  elementary::tanh(a)) \
  X(erf,     floating,  elementary::erf(a)) \
  X(sigmoid, floating,  1 / (1 + elementary::exp(-a))) \
  X(gelu,    floating,  a / 2 * (1 + elementary::erf(a * (std::numbers::sqrt2_v<T> / 2)))) \
  X(floor,   floating,  std::floor(a)) \
  X(ceil,    floating,  std::ceil(a)) \
  X(round,   floating,  std::nearbyint(a)) \
  X(trunc,   floating,  std::trunc(a)) \
  X(bit_not, integral,  complement(a)) \
  X(add,     any,       wrapping(a) + wrapping(b)) \
  X(sub,     any,       wrapping(a) - wrapping(b)) \
  X(mul,     any,       wrapping(a) * wrapping(b)) \
  X(div,     any,       quotient(a, b)) \
  X(rem,     any,       remainder(a, b)) \
  X(pow,     floating,  std::pow(a, b)) \
  X(atan2,   floating,  std::atan2(a, b)) \
  X(copysign, floating, std::copysign(a, b)) \
  X(min,     any,       a < b || is_nan(a) ? a : b) \
  X(max,     any,       a > b || is_nan(a) ? a : b) \
  X(bit_and, integral,  a & b) \
  X(bit_or,  integral,  a | b) \
  X(bit_xor, integral,  a ^ b) \
  X(shift_left,  integral, is_shift(b) ? wrapping(a) << b : 0) \
  X(shift_right, integral, is_shift(b) ? a >> b : int64_t{a} >> 63) \
  X(eq,      predicate, a == b) \
  X(ne,      predicate, a != b) \
  X(lt,      predicate, a < b) \
  X(le,      predicate, a <= b)
// clang-format on

/// An integer in an unsigned type that is not promoted, so that arithmetic on it wraps.
template <class T>
auto wrapping(T a) {
  if constexpr (std::floating_point<T>) {
    return a;
  } else {
    return static_cast<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(a);
  }
}

template <class T>
bool is_nan(T a) {
  return a != a;  // NOLINT(misc-redundant-expression): only a NaN differs from itself.
}

template <class T>
T magnitude(T a) {
  if constexpr (std::floating_point<T>) {
    return std::abs(a);
  } else {
    return a > 0 ? a : static_cast<T>(-wrapping(a));
  }
}

template <class T>
T complement(T a) {
  return static_cast<T>(a ^ static_cast<T>(-1));
}

/// Whether a shift by `count` leaves any bit in place.
template <std::integral T>
bool is_shift(T count) {
  return static_cast<uint64_t>(count) < 8 * sizeof(T);
}

/// Dividing by it overflows for the least integer.
template <std::integral T>
bool is_minus_one(T a) {
  return std::signed_integral<T> && a == static_cast<T>(-1);
}

template <class T>
T quotient(T a, T b) {
  if constexpr (std::integral<T>) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return static_cast<T>(-wrapping(a));
  }
  return static_cast<T>(a / b);
}

template <class T>
T remainder(T a, T b) {
  if constexpr (std::integral<T>) {
    return static_cast<T>(b == 0 || is_minus_one(b) ? 0 : a % b);
  } else {
    return std::fmod(a, b);
  }
}

/// A float that is out of range saturates, and NaN gives 0.
template <std::integral Integer, std::floating_point Float>
Integer saturate(Float a) {
  constexpr Integer kMin = std::numeric_limits<Integer>::min();
  constexpr Integer kMax = std::numeric_limits<Integer>::max();
  constexpr Float kLimit = -static_cast<Float>(kMin);
  if (a >= kLimit) return kMax;
  if (a <= -kLimit) return kMin;
  return is_nan(a) ? 0 : static_cast<Integer>(a);
}

/// As in PyTorch, a float reaches a narrow integer through a wide one, and a 16-bit float is
/// reached through float.
template <class To, class From>
To convert(From a) {
  if constexpr (std::same_as<To, bool>) {
    return a != 0;
  } else if constexpr (std::integral<To> && std::floating_point<From>) {
    return static_cast<To>(saturate<std::conditional_t<sizeof(To) == 8, int64_t, int32_t>>(a));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(a));
  } else {
    return static_cast<To>(a);
  }
}

}  // namespace cupola::cpu::CUPOLA_ISA
