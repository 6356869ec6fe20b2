#include "cuda/driver/library.h"

#include <dlfcn.h>

#include "base/check.h"

namespace cupola::cuda {

// dlopen matches loaded libraries by name first, then tries our run path into NVIDIA's wheels.
Library::Library(const char* file, const char* remedy)
    : file_(file), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) fail<DeviceError>("{}. {}", dlerror(), remedy);
}

void* Library::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  require<DeviceError>(address != nullptr, "{} is too old: it has no {}", file_, symbol);
  return address;
}

}  // namespace cupola::cuda
