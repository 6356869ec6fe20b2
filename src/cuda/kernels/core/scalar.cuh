#pragma once

// What printed programs are made of: the IR's scalar ops, index arithmetic and loads.

#include "core/approximate.cuh"

#define CUPOLA_UNROLL _Pragma("unroll")

namespace op {

/// Integer arithmetic wraps, which C++ promises only of unsigned types.
template <class T>
CUPOLA_DEVICE auto wrapping(T x) {
  if constexpr (is_float<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x);
  }
}

template <class To, class From>
CUPOLA_DEVICE Wide<To> cast(From x) {
  if constexpr (is_fp8<To> || (is_half<To> && sizeof(From) > 1)) {
    return widen(narrow<To>(f32(x)));
  } else if constexpr (is_same<Wide<To>, f32> && is_same<From, i8>) {
    // As the low bits of 1.5 * 2^23. A signed byte's conversion has an eighth of an addition's
    // rate.
    return __int_as_float(0x4b400000 + x) - 0x1.8p23f;
  } else if constexpr (is_float<From> && sizeof(To) < 4 && !is_same<To, bool>) {
    return To(i64(x));
  } else {
    return Wide<To>(x);
  }
}

template <class To, class From>
CUPOLA_DEVICE To saturate(From x) {
  const f32 real = is_same<From, f32> ? x : ::rint(x);  // Narrowing a double could make a tie.
  i32 whole;
  if constexpr (is_same<To, u8>) {
    asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(whole) : "f"(real));
  } else {
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(whole) : "f"(real));
  }
  __builtin_assume(whole == To(whole));
  return whole;
}

template <class To, class From>
CUPOLA_DEVICE Wide<To> quantize(From x) {
  if constexpr (is_fp8<To>) {
    return widen(To{u8(saturate_pair<To>(f32(x), 0))});
  } else {
    return saturate<To>(x);
  }
}

/// Never contracted into a sum: softmax's x * scale - max(x * scale) must be exactly zero.
template <class T>
CUPOLA_DEVICE T mul(T a, T b) {
  if constexpr (is_same<T, f32>) {
    return __fmul_rn(a, b);
  } else if constexpr (is_same<T, f64>) {
    return __dmul_rn(a, b);
  } else {
    return T(wrapping(a) * wrapping(b));
  }
}

template <class T>
CUPOLA_DEVICE T neg(T a) {
  return T(-wrapping(a));
}

template <class T>
CUPOLA_DEVICE T abs(T a) {
  if constexpr (is_float<T>) {
    return ::fabs(a);
  } else {
    return a > 0 ? a : neg(a);
  }
}

/// 1 in place of the divisors that could fail. A branch would keep the lanes' divisions apart.
template <class T>
CUPOLA_DEVICE T safe_divisor(T b) {
  return b == 0 | i64(b) == -1 ? T(1) : b;
}

/// Truncates. The division of 16-bit integers would be a call, so those go through floats, where
/// the half keeps the quotient further from a whole number than its error.
template <class T>
CUPOLA_DEVICE T safe_quotient(T a, T b) {
  if constexpr (sizeof(T) < 4) {
    return T(__float2int_rz(__fdividef(a + ::copysignf(0.5f, a), safe_divisor(b))));
  } else {
    return a / safe_divisor(b);
  }
}

template <class T>
CUPOLA_DEVICE T div(T a, T b) {
  if constexpr (is_float<T>) {
    return a / b;
  } else {
    const T quotient = safe_quotient(a, b);
    return b == 0 ? T(0) : i64(b) == -1 ? neg(a) : quotient;
  }
}

template <class T>
CUPOLA_DEVICE T rem(T a, T b) {
  if constexpr (is_float<T>) {
    return ::fmod(a, b);
  } else {
    return T(a - safe_quotient(a, b) * safe_divisor(b));
  }
}

template <class T>
CUPOLA_DEVICE T bit_not(T a) {
  if constexpr (is_same<T, bool>) {
    return !a;
  } else {
    return T(~a);
  }
}

template <class T>
CUPOLA_DEVICE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

#define CUPOLA_UNARY(name, result) \
  template <class T>               \
  CUPOLA_DEVICE T name(T a) {      \
    return result;                 \
  }
#define CUPOLA_BINARY(Result, name, result) \
  template <class T>                        \
  CUPOLA_DEVICE Result name(T a, T b) {     \
    return Result(result);                  \
  }

// clang-format off
CUPOLA_UNARY(sqrt, ::sqrt(a))
CUPOLA_UNARY(rsqrt, ::rsqrt(a))
CUPOLA_UNARY(exp, ::exp(a))
CUPOLA_UNARY(expm1, ::expm1(a))
CUPOLA_UNARY(log, ::log(a))
CUPOLA_UNARY(log1p, ::log1p(a))
CUPOLA_UNARY(sin, ::sin(a))
CUPOLA_UNARY(cos, ::cos(a))
CUPOLA_UNARY(tan, ::tan(a))
CUPOLA_UNARY(asin, ::asin(a))
CUPOLA_UNARY(acos, ::acos(a))
CUPOLA_UNARY(atan, ::atan(a))
CUPOLA_UNARY(sinh, ::sinh(a))
CUPOLA_UNARY(cosh, ::cosh(a))
CUPOLA_UNARY(asinh, ::asinh(a))
CUPOLA_UNARY(acosh, ::acosh(a))
CUPOLA_UNARY(atanh, ::atanh(a))
CUPOLA_UNARY(erfc, ::erfc(a))
CUPOLA_UNARY(exp2, ::exp2(a))
CUPOLA_UNARY(log2, ::log2(a))
CUPOLA_UNARY(log10, ::log10(a))
CUPOLA_UNARY(tanh, ::tanh(a))
CUPOLA_UNARY(erf, ::erf(a))
CUPOLA_UNARY(sigmoid, 1 / (1 + ::exp(-a)))
CUPOLA_UNARY(gelu, a * T(0.5) * (1 + ::erf(a * T(0.70710678118654752440))))
CUPOLA_UNARY(floor, ::floor(a))
CUPOLA_UNARY(ceil, ::ceil(a))
CUPOLA_UNARY(round, ::rint(a))
CUPOLA_UNARY(trunc, ::trunc(a))
CUPOLA_BINARY(T, add, wrapping(a) + wrapping(b))
CUPOLA_BINARY(T, sub, wrapping(a) - wrapping(b))
CUPOLA_BINARY(T, pow, ::pow(a, b))
CUPOLA_BINARY(T, atan2, ::atan2(a, b))
CUPOLA_BINARY(T, copysign, ::copysign(a, b))
CUPOLA_BINARY(T, min, a < b || a != a ? a : b)
CUPOLA_BINARY(T, max, a > b || a != a ? a : b)
CUPOLA_BINARY(T, bit_and, a & b)
CUPOLA_BINARY(T, bit_or, a | b)
CUPOLA_BINARY(T, bit_xor, a ^ b)
CUPOLA_BINARY(T, shift_left, u64(b) < 8 * sizeof(T) ? wrapping(a) << b : 0)
CUPOLA_BINARY(T, shift_right, u64(b) < 8 * sizeof(T) ? a >> b : i64(a) >> 63)
CUPOLA_BINARY(bool, eq, a == b)
CUPOLA_BINARY(bool, ne, a != b)
CUPOLA_BINARY(bool, lt, a < b)
CUPOLA_BINARY(bool, le, a <= b)
// clang-format on

#undef CUPOLA_UNARY
#undef CUPOLA_BINARY

#if CUPOLA_CAPABILITY >= 80
template <>
CUPOLA_DEVICE f32 min(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <>
CUPOLA_DEVICE f32 max(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace op

/// Printed code's integer zero, which the assembler cannot see to be one. That of CUDA 13.0 fuses a
/// clamp at zero and a test of its result into a VIMNMX.RELU whose predicate is wrong. As a
/// template it gives a constant bank only to the kernels that use it.
template <class = void>
__constant__ i32 hidden_zero = 0;

/// Of a dividend that is not negative, for which unsigned division is cheaper.
template <class Index>
CUPOLA_DEVICE Index quotient(Index a, Index divisor) {
  return op::wrapping(a) / op::wrapping(divisor);
}
template <class Index>
CUPOLA_DEVICE Index residue(Index a, Index divisor) {
  return op::wrapping(a) % op::wrapping(divisor);
}
template <class Index>
CUPOLA_DEVICE Index floor_quotient(Index a, Index divisor) {
  return a < 0 ? ~quotient<Index>(~a, divisor) : quotient(a, divisor);
}
template <class Index>
CUPOLA_DEVICE Index floor_residue(Index a, Index divisor) {
  return a - floor_quotient(a, divisor) * divisor;
}

/// Clamps an index that came from data, and reports it if that changes one that is `in_use`.
CUPOLA_DEVICE i64 checked_index(i64 index, i64 extent, bool in_use, i32* fault) {
  if (0 <= index && index < extent) return index;
  if (in_use) *fault = 1;
  return index < 0 || extent == 0 ? 0 : extent - 1;
}

/// What is read in place of an element outside its tensor. Choosing an address takes no branch, so
/// the loads of a window go out together; it is not const, or the compiler would branch after all.
__device__ Run<u64, 16> zeros;

template <class T>
CUPOLA_DEVICE const T* or_zeros(const T* from, bool inside) {
  return inside ? from : reinterpret_cast<const T*>(&zeros);
}

template <class T>
CUPOLA_DEVICE Wide<T> load_widened(const T* from, bool inside) {
  return widen(*or_zeros(from, inside));
}

/// Reads an aligned run.
template <class T, int N>
CUPOLA_DEVICE void load_widened(Wide<T> (&values)[N], const T* from, bool inside) {
  static_assert(sizeof(Run<T, N>) <= sizeof(zeros));
  const Run<T, N> run = load_run<N>(or_zeros(from, inside));
  CUPOLA_UNROLL for (int i = 0; i < N; ++i) values[i] = widen(run.at[i]);
}

/// An element of an aligned run of eight-bit integers of type T, as the low bits of 2^23. That
/// takes one permutation and one addition, where the compiler would shift, mask and convert.
template <class T>
CUPOLA_DEVICE f32 byte_as_float(const void* run, int i) {
  constexpr u32 kOffset = is_same<T, i8> ? 128 : 0;
  const u32 word = static_cast<const u32*>(run)[i / 4] ^ kOffset * 0x01010101;
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i % 4)) - (0x1p23f + kOffset);
}

/// Stores an aligned run of op::quantize()s, two to an instruction.
template <int N, class T>
CUPOLA_DEVICE void store_quantized(T* to, const f32 (&values)[N]) {
  if constexpr (N < 4) {
    Wide<T> quantized[N];
    CUPOLA_UNROLL for (int i = 0; i < N; ++i) quantized[i] = op::quantize<T>(values[i]);
    store_run(to, quantized);
  } else {
    // Shifts `word` up, and puts two values below it.
    const auto push = [](u32 word, f32 low, f32 high) -> u32 {
      if constexpr (is_fp8<T>) {
        asm("{ .reg .b16 upper; cvt.u16.u32 upper, %0; mov.b32 %0, {%1, upper}; }"
            : "+r"(word)
            : "h"(saturate_pair<T>(low, high)));
      } else if constexpr (is_same<T, u8>) {
        asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;"
            : "+r"(word)
            : "r"(__float2int_rn(low)), "r"(__float2int_rn(high)));
      } else {
        asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;"
            : "+r"(word)
            : "r"(__float2int_rn(low)), "r"(__float2int_rn(high)));
      }
      return word;
    };
    Run<u32, N / 4> words;
    CUPOLA_UNROLL for (int i = 0; i < N; i += 4) words.at[i / 4] =
        push(push(0, values[i + 2], values[i + 3]), values[i], values[i + 1]);
    *reinterpret_cast<Run<u32, N / 4>*>(to) = words;
  }
}
