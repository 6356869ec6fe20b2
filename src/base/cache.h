#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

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

}  // namespace cupola
