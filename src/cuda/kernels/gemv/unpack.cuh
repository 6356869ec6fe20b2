#pragma once

// Weights of eight or four bits, widened in registers to pairs of 16-bit floats. Every value is
// exact. Conversion instructions are too slow to keep up with memory, so the bits are moved into
// a float's fields instead.
//
// Of the n weights in a word, pair i has numbers i and i + n / 2, since one mask takes both. The
// order along a sum is free, so the other factor is merely put in the same order.

#include "core/types.cuh"

namespace gemv {

constexpr u32 kBothHalves = 0x10001;

/// a * b + c, on pairs of the 16-bit float T.
template <class T>
CUPOLA_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_same<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// (word & mask) ^ flips. The compiler would take two instructions for two constants.
CUPOLA_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flips) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flips));
  return result;
}

/// From kBits of the type Stored to the 16-bit float T.
template <class T, class Stored, int kBits>
class Unpacker {
  static constexpr int kMantissa = is_same<T, f16> ? 10 : 7, kBias = is_same<T, f16> ? 15 : 127;
  static constexpr u32 kSigns = 0x8000 * kBothHalves;

  template <int kExponent>
  static constexpr u32 kPowerOfTwo = u32{kBias + kExponent << kMantissa} * kBothHalves;
  /// From here to twice as much, a float's mantissa counts in ones.
  static constexpr u32 kBase = kPowerOfTwo<kMantissa>;

 public:
  static constexpr int kPairs = 16 / kBits;
  using Pairs = Run<u32, kPairs>;

  static CUPOLA_DEVICE Pairs unpack(u32 word) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (kBits == 16) {
        pairs.at[i] = word;
      } else if constexpr (is_same<Stored, e4m3>) {
        pairs.at[i] = finite_e4m3(word << (1 - i) * kBits);
      } else if constexpr (is_same<Stored, e5m2>) {
        pairs.at[i] = any_e5m2(word << (1 - i) * kBits);
      } else {
        pairs.at[i] = integers(word >> i * kBits);
      }
    }
    // One NaN among a row's weights is as good as another.
    if constexpr (is_same<Stored, e4m3>) pairs.at[0] = has_nan(word) ? ~0u : pairs.at[0];
    return pairs;
  }

  /// Adjacent elements of the other factor, in the order of the weights' pairs.
  static CUPOLA_DEVICE Pairs reorder(const Pairs& adjacent) {
    if constexpr (kPairs == 1) return adjacent;
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs.at[i] = __byte_perm(adjacent.at[i / 2], adjacent.at[(i + kPairs) / 2],
                                i % 2 == 0 ? 0x5410 : 0x7632);
    }
    return pairs;
  }

  static CUPOLA_DEVICE u32 subtract(u32 a, u32 b) {
    return fma_pairs<T>(b, kPowerOfTwo<0> | kSigns, a);
  }

 private:
  /// Of the low bits of each half.
  static CUPOLA_DEVICE u32 integers(u32 word) {
    constexpr u32 kTop = (1 << kBits - 1) * kBothHalves, kRest = kTop - kBothHalves;
    if constexpr (kBits <= kMantissa) {
      constexpr u32 kZero = kBase | (is_same<Stored, i8> ? kTop : 0);
      return subtract(mask_and_flip(word, kTop | kRest, kZero), kZero);
    } else {
      // The top bit has no room in the mantissa. In the exponent, it doubles what is subtracted.
      const u32 doubled = mask_and_flip(is_same<Stored, i8> ? word : ~word, kTop, kBase);
      const u32 centred = subtract(mask_and_flip(word, kRest, kBase), doubled);
      return is_same<Stored, i8> ? centred : subtract(centred, kBase | kSigns);
    }
  }

  /// Of the high byte of each half. A product corrects the exponent's bias, and normalises.
  static CUPOLA_DEVICE u32 finite_e4m3(u32 word) {
    constexpr int kShift = 11 - kMantissa, kOwnBias = 7;
    const u32 magnitudes = word >> kShift & (0x7f00 >> kShift) * kBothHalves;
    return fma_pairs<T>(mask_and_flip(word, kSigns, magnitudes), kPowerOfTwo<kBias - kOwnBias>,
                        kSigns);
  }

  static CUPOLA_DEVICE bool has_nan(u32 word) {
    return ((word & 0x7f7f7f7f) + 0x01010101 & 0x80808080) != 0;
  }

  /// Likewise. It is the high byte of a float16.
  static CUPOLA_DEVICE u32 any_e5m2(u32 word) {
    word &= 0xff00 * kBothHalves;
    if constexpr (is_same<T, f16>) return word;
    return __byte_perm(__float_as_uint(widen(f16{static_cast<u16>(word)})),
                       __float_as_uint(widen(f16{static_cast<u16>(word >> 16)})), 0x7632);
  }
};

}  // namespace gemv
