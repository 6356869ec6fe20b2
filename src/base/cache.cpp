#include "base/cache.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/files.h"
#include "base/fork.h"
#include "base/hash.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;
using Clock = fs::file_time_type::clock;

/// Nothing else is ever deleted, as the folder may be shared with other programs.
constexpr auto kEntry = ".cupola-entry", kDraft = ".cupola-draft";

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

fs::path cache_root() {
  if (auto chosen = variable("CUPOLA_CACHE_DIR"); !chosen.empty()) return chosen;
  if (fs::path xdg = variable("XDG_CACHE_HOME"); !xdg.empty()) return xdg / "cupola";
  return fs::path(variable("HOME")) / ".cache" / "cupola";
}

/// The bytes that a variable gives in mebibytes, which are `mebibytes` if it is not set.
uintmax_t bytes_in(const char* name, uint32_t mebibytes) {
  const std::string text = variable(name);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mebibytes);
  require<InputError>(text.empty() || (error == std::errc() && *end == '\0'),
                      "{} is {:?}, but must be a whole number of mebibytes", name, text);
  return uintmax_t{mebibytes} << 20;
}

uintmax_t size_limit() { return bytes_in("CUPOLA_CACHE_MIB", 2048); }

/// An entry's file starts with this. It covers the key, so no entry can pass for another.
std::string checksum(std::string_view key, std::string_view entry) {
  return fmt::format("{:016x}", hash(entry, hash(key)));
}
constexpr size_t kChecksumSize = 16;

/// Deletes the entries used longest ago until `bytes` are left, and what killed builds left behind.
void trim(const fs::path& root, uintmax_t bytes) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code gone;  // Another process may be trimming too.
  for (const auto& folder : fs::directory_iterator(root)) {
    for (const auto& file : fs::directory_iterator(folder, gone)) {
      const fs::path kind = file.path().extension();
      if (kind != kEntry && kind != kDraft) continue;
      const auto used = file.last_write_time(gone);
      const uintmax_t size = file.file_size(gone);
      if (gone) continue;
      if (kind == kEntry) {
        entries.emplace_back(used, size, file.path());
      } else if (used < Clock::now() - std::chrono::hours(1)) {
        fs::remove(file, gone);
      }
    }
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t total = 0;
  for (const auto& [used, size, path] : entries) {
    total += size;
    if (total > bytes) fs::remove(path, gone);
  }
}

/// Each walk of the cache frees room for many more entries, which need none.
void make_room(const fs::path& root, uintmax_t bytes, uintmax_t limit) {
  static std::mutex mutex;
  static auto& rooms = *new std::map<std::pair<fs::path, uintmax_t>, uintmax_t>;
  const NoFork no_fork;
  const std::scoped_lock lock(mutex);
  uintmax_t& room = rooms[{root, limit}];
  if (bytes > room) {
    room = std::max(bytes, limit / 16);
    trim(root, limit - room);
  }
  room -= bytes;
}

}  // namespace

Cache::Cache(std::string_view folder) : folder_(cache_root() / folder) {}

std::optional<std::string> Cache::find(std::string_view key) const {
  try {
    const fs::path path = folder_ / (digest(key) + kEntry);
    const Bytes file = map_file(path);
    if (file.view.size() < kChecksumSize) return std::nullopt;
    const std::string_view entry = file.view.substr(kChecksumSize);
    if (!file.view.starts_with(checksum(key, entry))) return std::nullopt;
    std::error_code read_only;
    fs::last_write_time(path, Clock::now(), read_only);
    return std::string(entry);
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

void Cache::store(std::string_view key, std::string_view entry) const {
  const uintmax_t bytes = kChecksumSize + entry.size(), limit = size_limit();
  if (bytes > limit) return;
  try {
    fs::create_directories(folder_);
    make_room(folder_.parent_path(), bytes, limit);
    const std::string sum = checksum(key, entry);
    replace_file(folder_ / (digest(key) + kEntry), std::array<std::string_view, 2>{sum, entry},
                 false);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the next build redoes it.
  }
}

bool are_too_large_for_memory(int64_t bytes) {
  return std::cmp_greater(bytes, bytes_in("CUPOLA_SPILL_MIB", 6144));
}

Bytes spill(const Bytes& bytes) {
  constexpr size_t kLeast = 1 << 20;  // A process may have only so many mappings.
  constexpr uintmax_t kLeftToOthers = uintmax_t{4} << 30;
  if (bytes.view.size() < kLeast) return bytes;
  try {
    const fs::path root = cache_root();
    fs::create_directories(root);
    const bool has_room = fs::space(root).available >= bytes.view.size() + kLeftToOthers;
    return has_room ? map_unnamed(bytes, root) : bytes;
  } catch (const std::system_error&) {
    return bytes;
  }
}

}  // namespace cupola
