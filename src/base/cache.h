#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace cupola {

/// One folder of the disk cache. A key is all that shapes its entry, and the entry is named by its
/// hash. A damaged, full or read-only cache only misses.
class Cache {
 public:
  /// Under CUPOLA_CACHE_DIR, by default the XDG cache folder.
  explicit Cache(std::string_view folder);

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view entry) const;

 private:
  std::filesystem::path folder_;
};

/// Whether weights of so many bytes are to spill(). CUPOLA_SPILL_MIB sets the limit.
bool are_too_large_for_memory(int64_t bytes);
/// Moves bytes to the cache's disk for as long as they live, so that Bytes::evict() frees their
/// memory. If the disk is full or read-only, they stay where they are.
Bytes spill(const Bytes& bytes);

}  // namespace cupola
