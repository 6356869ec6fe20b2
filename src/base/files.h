#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace cupola {

/// Writes `pieces` beside `path` and renames the result over it, so that a reader sees the old
/// file or the new one, whole. `durable` makes that hold across a power cut too.
/// Throws std::system_error.
void replace_file(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                  bool durable);

/// Read-only bytes, and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;

  static Bytes own(std::string bytes);
  [[nodiscard]] Bytes part(size_t offset, size_t size) const {
    return {view.substr(offset, size), owner};
  }
  /// If they are part of a mapped file, gives their pages back. They can still be read.
  void evict() const;
  /// Whether they are part of a mapped file that has since been written to, and so are lost.
  [[nodiscard]] bool is_stale() const;
};

/// Maps a whole file into memory. Throws std::system_error.
Bytes map_file(const std::filesystem::path& path);

/// The same bytes, mapped from a file in `folder` that has no name, and so ends with them. Those
/// that are mapped already stay as they are. Throws std::system_error.
Bytes map_unnamed(const Bytes& bytes, const std::filesystem::path& folder);

}  // namespace cupola
