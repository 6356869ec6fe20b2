#pragma once

// The element types, named as the IR names them, and how they move between memory and registers.

#define CUPOLA_DEVICE __device__ __forceinline__

// The architecture whose instructions a kernel keeps to. CUPOLA_LIMITS makes it an older one.
#ifndef CUPOLA_CAPABILITY
#define CUPOLA_CAPABILITY (__CUDA_ARCH__ / 10)
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

/// The floats of 16 and 8 bits are storage only: arithmetic is done in f32.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool First, class A, class B>
struct Chooser {
  using Type = A;
};
template <class A, class B>
struct Chooser<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Choose = typename Chooser<First, A, B>::Type;

template <class T>
constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T>
constexpr bool is_fp8 = is_same<T, e4m3> || is_same<T, e5m2>;
template <class T>
constexpr bool is_float = is_half<T> || is_fp8<T> || is_same<T, f32> || is_same<T, f64>;

template <class T>
CUPOLA_DEVICE T widen(T x) {
  return x;
}
/// In a caller's tensor, any byte but zero is true.
CUPOLA_DEVICE bool widen(const bool& x) { return reinterpret_cast<const u8&>(x) != 0; }
CUPOLA_DEVICE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
CUPOLA_DEVICE f32 widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }

/// Two FP8 values as two f16, which hold them exactly.
template <class T>
CUPOLA_DEVICE u32 as_f16_pair(u16 pair) {
  const u32 high = __byte_perm(pair, 0, 0x1404);  // An e5m2 is the high byte of an f16.
  if constexpr (is_same<T, e5m2>) return high;
  u32 wide;
#if CUPOLA_CAPABILITY >= 89
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
#else
  // Only a NaN carries into the top of the exponent. The biases differ by a factor of 256.
  const u32 magnitudes = high >> 1 & 0x3f803f80, nans = magnitudes + 0x00800080 & 0x40004000;
  const u32 small = high & 0x80008000 | magnitudes | nans;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(wide) : "r"(small), "r"(0x5c005c00));
#endif
  return wide;
}
CUPOLA_DEVICE f32 widen(e4m3 x) { return widen(f16{u16(as_f16_pair<e4m3>(x.bits))}); }
CUPOLA_DEVICE f32 widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }

/// Two values as the nearest finite ones of the FP8 type T. NaN stays NaN.
template <class T>
CUPOLA_DEVICE u16 saturate_pair(f32 low, f32 high) {
#if CUPOLA_CAPABILITY >= 89
  u16 pair;
  if constexpr (is_same<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  }
  return pair;
#else
  const auto bits = [](f32 x) -> u32 {
    constexpr bool kIsFine = is_same<T, e4m3>;
    constexpr u32 kShift = kIsFine ? 20 : 21, kRebias = 127 - (kIsFine ? 7 : 15) << 23;
    constexpr u32 kRounder = kRebias + (kShift + 1 << 23);  // Its last place is a subnormal's.
    const f32 size = fminf(fabsf(x), kIsFine ? 448 : 57344);
    const u32 word = __float_as_uint(size);
    const u32 subnormal = __float_as_uint(size + __uint_as_float(kRounder)) - kRounder;
    const u32 normal = word - kRebias + (1 << kShift - 1) - 1 + (word >> kShift & 1) >> kShift;
    const u32 number = word < kRebias + (1 << 23) ? subnormal : normal;
    return x != x ? 0x7f : __float_as_uint(x) >> 24 & 0x80 | number;
  };
  return bits(low) | bits(high) << 8;
#endif
}

/// The type that arithmetic on T is done in.
template <class T>
using Wide = decltype(widen(T{}));

/// Rounds to nearest, ties to even.
template <class T>
CUPOLA_DEVICE T narrow(Wide<T> x) {
  if constexpr (is_same<T, f16>) {
    f16 rounded;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
    return rounded;
  } else if constexpr (is_same<T, bf16>) {
    bf16 rounded;
#if CUPOLA_CAPABILITY >= 80
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
#else
    const u32 word = __float_as_uint(x);
    rounded.bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
    return rounded;
  } else if constexpr (is_fp8<T>) {
    const bool overflows = is_same<T, e5m2> && fabsf(x) >= 61440;  // The next value is infinity.
    return T{u8(saturate_pair<T>(x, 0) + overflows)};
  } else {
    return x;
  }
}

/// Two values rounded to the 16-bit float T, as one register.
template <class T>
CUPOLA_DEVICE u32 narrow_pair(f32 low, f32 high) {
#if CUPOLA_CAPABILITY >= 80
  u32 pair;
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
#else
  u32 pair;  // Of this move and the conversions of float16, the assembler makes one instruction.
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(narrow<T>(low).bits), "h"(narrow<T>(high).bits));
  return pair;
#endif
}

/// N adjacent elements, which move in accesses of up to 16 bytes. N is a power of two.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

// Never mark an activation's pointer `const __restrict__`: that allows the read-only path, and
// loads from it may move above wait_for_previous_kernel().

template <int N, class T>
CUPOLA_DEVICE Run<T, N> load_run(const T* from) {
  return *reinterpret_cast<const Run<T, N>*>(from);
}

template <int N, class T>
CUPOLA_DEVICE void store_run(T* to, const Wide<T> (&values)[N]) {
  if constexpr (is_half<T> && N > 1) {
    Run<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.at[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Run<u32, N / 2>*>(to) = pairs;
  } else if constexpr ((is_same<T, u8> || is_same<T, i8>) && N >= 4) {
    Run<u32, N / 4> words;
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      words.at[i / 4] = __byte_perm(__byte_perm(values[i], values[i + 1], 0x40),
                                    __byte_perm(values[i + 2], values[i + 3], 0x40), 0x5410);
    }
    *reinterpret_cast<Run<u32, N / 4>*>(to) = words;
  } else {
    Run<T, N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.at[i] = narrow<T>(values[i]);
    *reinterpret_cast<Run<T, N>*>(to) = run;
  }
}
