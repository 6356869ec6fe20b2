#pragma once

// The 16-bit float formats on the host. Branch-free, so that loops over them vectorise.

#include <algorithm>
#include <bit>
#include <cstdint>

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

}  // namespace cupola
