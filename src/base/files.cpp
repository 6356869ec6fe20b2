#include "base/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <system_error>

namespace cupola {
namespace {

namespace fs = std::filesystem;

void check_errno(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

struct Descriptor {
  Descriptor(const fs::path& path, int flags, mode_t mode = 0666)
      : id(open(path.c_str(), flags | O_CLOEXEC, mode)) {
    check_errno(id >= 0);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(id); }

  int id;
};

/// The deleter of a mapping, by which Bytes know that they are one.
struct Mapping {
  fs::path path;
  struct stat status;

  void operator()(void* data) const { munmap(data, status.st_size); }
};

fs::path draft_in(const fs::path& folder) {
  return folder / fmt::format(".{:08x}.cupola-draft", std::random_device()());
}

void write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.id, bytes.data(), bytes.size());
    check_errno(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

Bytes map_whole(const Descriptor& file, fs::path path) {
  Mapping mapping{std::move(path), {}};
  check_errno(fstat(file.id, &mapping.status) == 0);
  const auto size = static_cast<size_t>(mapping.status.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.id, 0);
  check_errno(data != MAP_FAILED);
  return {{static_cast<const char*>(data), size}, std::shared_ptr<void>(data, std::move(mapping))};
}

}  // namespace

void replace_file(const fs::path& path, std::span<const std::string_view> pieces, bool durable) {
  const fs::path target = fs::weakly_canonical(fs::absolute(path));  // Writes through a link.
  const fs::path draft = draft_in(target.parent_path());
  const Descriptor file(draft, O_WRONLY | O_CREAT | O_EXCL);
  try {
    for (std::string_view piece : pieces) write_all(file, piece);
    if (durable) check_errno(fsync(file.id) == 0);
    if (fs::is_regular_file(target)) fs::permissions(draft, fs::status(target).permissions());
    fs::rename(draft, target);
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

Bytes Bytes::own(std::string bytes) {
  auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {*owner, owner};
}

void Bytes::evict() const {
  if (!std::get_deleter<Mapping>(owner)) return;
  const size_t lead = reinterpret_cast<uintptr_t>(view.data()) % getpagesize();
  madvise(const_cast<char*>(view.data() - lead), lead + view.size(), MADV_DONTNEED);
}

bool Bytes::is_stale() const {
  const auto* mapping = std::get_deleter<Mapping>(owner);
  struct stat now{};
  if (!mapping || stat(mapping->path.c_str(), &now) != 0) return false;
  const struct stat& then = mapping->status;
  return now.st_dev == then.st_dev && now.st_ino == then.st_ino &&
         (now.st_size != then.st_size || now.st_mtim.tv_sec != then.st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != then.st_mtim.tv_nsec);
}

Bytes map_file(const fs::path& path) {
  if (fs::file_size(path) == 0) return {};  // This also refuses all but regular files.
  return map_whole(Descriptor(path, O_RDONLY), fs::absolute(path));
}

Bytes map_unnamed(const Bytes& bytes, const fs::path& folder) {
  if (bytes.view.empty() || std::get_deleter<Mapping>(bytes.owner)) return bytes;
  const fs::path draft = draft_in(folder);
  const Descriptor file(draft, O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  fs::remove(draft);
  write_all(file, bytes.view);
  return map_whole(file, {});
}

}  // namespace cupola
