#pragma once

// The element types on the host. The 16-bit floats are branch-free, so that loops vectorise.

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
    case DType::f32: return f(float{});
    case DType::f64: break;
  }
  return f(double{});
}

}  // namespace cupola
