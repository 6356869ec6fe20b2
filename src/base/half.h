#pragma once

// The element types on the host. The small floats are branch-free, so that loops vectorise.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"

namespace cupola {

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the sum's fraction.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
    const uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < 0x38800000 ? subnormal : std::min(normal, 0x7c00U);
    bits =
        static_cast<uint16_t>((word >> 16 & 0x8000) | (magnitude > 0x7f800000 ? 0x7e00 : finite));
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fffU, shifted = magnitude << 13;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude | 0x3f000000) - 0.5F);
    const uint32_t normal = shifted + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    return std::bit_cast<float>((bits & 0x8000U) << 16 | (magnitude < 0x400 ? subnormal : normal));
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>(is_nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// A float of eight bits, kFraction of which are its fraction. `kLast` is the magnitude that an
/// overflow gives.
template <int kFraction, uint32_t kLast>
struct Float8 {
  uint8_t bits;

  Float8() = default;
  explicit Float8(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value), magnitude = word & 0x7fffffff;
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kRounder) -
                               std::bit_cast<uint32_t>(kRounder);
    const uint32_t half = (1U << (kShift - 1)) - 1 + (magnitude >> kShift & 1);
    const uint32_t normal = (magnitude - kRebias + half) >> kShift;
    const uint32_t number = magnitude < kRebias + (1U << 23) ? subnormal : std::min(normal, kLast);
    bits = static_cast<uint8_t>((word >> 24 & 0x80) | (magnitude > 0x7f800000 ? 0x7f : number));
  }
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fU;
    const uint32_t subnormal = std::bit_cast<uint32_t>(
        std::bit_cast<float>(magnitude | std::bit_cast<uint32_t>(kRounder)) - kRounder);
    const uint32_t finite =
        magnitude >> kFraction == 0 ? subnormal : (magnitude << kShift) + kRebias;
    const uint32_t number = kHasInfinity && magnitude == kLast ? 0x7f800000 : finite;
    return std::bit_cast<float>((bits & 0x80U) << 24 | (magnitude > kLast ? 0x7fc00000 : number));
  }

 private:
  static constexpr int kShift = 23 - kFraction, kBias = (1 << (6 - kFraction)) - 1;
  static constexpr bool kHasInfinity = kLast % (1 << kFraction) == 0;
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  /// The last place of its fraction is worth the least subnormal.
  static constexpr float kRounder = std::bit_cast<float>(kRebias + ((kShift + 1U) << 23));
};

using E4M3 = Float8<3, 0x7e>;  ///< It has no infinity, so it saturates at 448.
using E5M2 = Float8<2, 0x7c>;

/// compute_type(), for C++ types.
template <class T>
using Held = std::conditional_t<std::is_class_v<T>, float, T>;

/// Calls `f` with a value of the type that stores `dtype`.
template <class Function>
auto with_type(DType dtype, Function f) {
  switch (dtype) {
    case DType::boolean: return f(bool{});
    case DType::u8: return f(uint8_t{});
    case DType::i8: return f(int8_t{});
    case DType::i16: return f(int16_t{});
    case DType::i32: return f(int32_t{});
    case DType::i64: return f(int64_t{});
    case DType::f16: return f(Float16{});
    case DType::bf16: return f(BFloat16{});
    case DType::e4m3: return f(E4M3{});
    case DType::e5m2: return f(E5M2{});
    case DType::f32: return f(float{});
    case DType::f64: break;
  }
  return f(double{});
}

}  // namespace cupola
