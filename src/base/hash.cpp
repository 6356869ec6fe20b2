#include "base/hash.h"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstring>

namespace cupola {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                   kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                   kPrime5 = 0x27D4EB2F165667C5;

template <class Word>
uint64_t take(std::string_view& bytes) {
  Word word;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

uint64_t mix(uint64_t lane, uint64_t word) {
  return std::rotl(lane + word * kPrime2, 31) * kPrime1;
}

}  // namespace

uint64_t hash(std::string_view bytes, uint64_t seed) {
  const size_t size = bytes.size();
  uint64_t h = seed + kPrime5;
  if (size >= 32) {
    std::array lanes{seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1};
    while (bytes.size() >= 32) {
      for (uint64_t& lane : lanes) lane = mix(lane, take<uint64_t>(bytes));
    }
    h = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
        std::rotl(lanes[3], 18);
    for (uint64_t lane : lanes) h = (h ^ mix(0, lane)) * kPrime1 + kPrime4;
  }
  h += size;
  while (bytes.size() >= 8) {
    h = std::rotl(h ^ mix(0, take<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (bytes.size() >= 4) h = std::rotl(h ^ take<uint32_t>(bytes) * kPrime1, 23) * kPrime2 + kPrime3;
  while (!bytes.empty()) h = std::rotl(h ^ take<uint8_t>(bytes) * kPrime5, 11) * kPrime1;
  h = (h ^ h >> 33) * kPrime2;
  h = (h ^ h >> 29) * kPrime3;
  return h ^ h >> 32;
}

std::string digest(std::string_view bytes) {
  return fmt::format("{:016x}{:016x}", hash(bytes, 0), hash(bytes, 1));
}

}  // namespace cupola
