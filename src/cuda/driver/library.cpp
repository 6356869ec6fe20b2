#include "cuda/driver/library.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>

#include "base/check.h"
#include "cuda/driver/toolkit.h"

namespace cupola::cuda {
namespace {

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;

/// NVRTC opens a companion by name, and has no run path by which to find the one beside it.
void open_companions(void* library, std::string_view file) {
  std::array<char, PATH_MAX> folder{};
  if (dlinfo(library, RTLD_DI_ORIGIN, folder.data()) != 0) return;
  const std::string prefix = fmt::format("{}-builtins.so.", file.substr(0, file.find('.')));
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder.data(), unreadable)) {
    if (entry.path().filename().string().starts_with(prefix)) dlopen(entry.path().c_str(), kFlags);
  }
}

void* open_library(const char* file) {
  if (void* loaded = dlopen(file, kFlags | RTLD_NOLOAD)) return loaded;
  for (const std::filesystem::path& folder : wheels().folders) {
    // The wheels for CUDA 12 have a folder each. A file's name says which release it is of.
    for (const char* wheel : {"cu13", "cublas", "cuda_nvrtc", "cudnn", "cufft"}) {
      if (void* found = dlopen((folder / wheel / "lib" / file).c_str(), kFlags)) return found;
    }
  }
  return dlopen(file, kFlags);
}

}  // namespace

Library::Library(const char* file, const char* remedy) : file_(file), handle_(open_library(file)) {
  if (!handle_) fail<DeviceError>("{}. {}", dlerror(), remedy);
  open_companions(handle_, std::filesystem::path(file).filename().string());
}

std::string Library::path() const {
  const link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : file_;
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  require<DeviceError>(address != nullptr, "{} is too old: it has no {}", file_, symbol);
  return address;
}

}  // namespace cupola::cuda
