#include "base/cache.h"

#include <array>
#include <cstdlib>
#include <system_error>

#include "base/files.h"
#include "base/hash.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;

constexpr size_t kChecksumSize = 32;  // An entry's file starts with the digest of the rest.

fs::path cache_root() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (auto chosen = variable("CUPOLA_CACHE_DIR"); !chosen.empty()) return chosen;
  if (auto xdg = variable("XDG_CACHE_HOME"); !xdg.empty()) return xdg / "cupola";
  return variable("HOME") / ".cache" / "cupola";
}

}  // namespace

Cache::Cache(std::string_view folder) : folder_(cache_root() / folder) {}

std::optional<std::string> Cache::find(std::string_view key) const {
  try {
    const Bytes file = map_file(folder_ / digest(key));
    if (file.view.size() < kChecksumSize) return std::nullopt;
    const std::string_view entry = file.view.substr(kChecksumSize);
    if (!file.view.starts_with(digest(entry))) return std::nullopt;
    return std::string(entry);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

void Cache::store(std::string_view key, std::string_view entry) const {
  try {
    fs::create_directories(folder_);
    const std::string checksum = digest(entry);
    replace_file(folder_ / digest(key), std::array<std::string_view, 2>{checksum, entry}, false);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next build redoes it.
  }
}

}  // namespace cupola
