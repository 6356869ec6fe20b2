#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cupola {

/// XXH64. Engine files store it, so unlike std::hash it must be the same in every build.
uint64_t hash(std::string_view bytes, uint64_t seed = 0);

/// 128 bits as hex digits, to name a cache entry or a kernel by its content.
std::string digest(std::string_view bytes);

}  // namespace cupola
