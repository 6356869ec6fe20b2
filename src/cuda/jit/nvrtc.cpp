#include "cuda/jit/nvrtc.h"

#include "base/cache.h"
#include "base/check.h"
#include "cuda/driver/toolkit.h"
#include "cuda/hardware.h"
#include "cuda/jit/headers.h"
#include "cuda/jit/nvrtc_worker.h"

namespace cupola::cuda {
namespace {

/// Adds the headers that `text` includes, and theirs in turn.
void add_included(std::string_view text, std::map<std::string, std::string>& headers) {
  constexpr std::string_view kInclude = "#include \"";
  for (size_t at = 0; (at = text.find(kInclude, at)) != std::string_view::npos;) {
    at += kInclude.size();
    const std::string_view name = text.substr(at, text.find('"', at) - at);
    for (const Header& header : kernel_headers()) {
      if (header.name == name && headers.try_emplace(header.name, header.text).second) {
        add_included(header.text, headers);
      }
    }
  }
}

}  // namespace

std::string compile_kernel(const std::string& source, const Target& target) {
  const Installation& nvrtc = nvrtc_installation();
  require<DeviceError>(nvrtc.version[0] <= cuda_major(),
                       "{} is for CUDA {}, but the other libraries are for CUDA {}", nvrtc.path,
                       nvrtc.version[0], cuda_major());
  // For a GPU that NVRTC does not know, the driver compiles the PTX of the last one before it.
  const int wanted = capability_of(target.architecture);
  const int known = *std::prev(
      std::ranges::upper_bound(nvrtc.capabilities.begin() + 1, nvrtc.capabilities.end(), wanted));
  const bool gives_ptx = known != wanted;
  const std::string architecture =
      gives_ptx ? fmt::format("-arch=compute_{}", known)
                : fmt::format("-arch=sm_{}{}", known, hardware_of(target).nvrtc_suffix);
  // "--minimal" spares NVRTC's parser the declarations of textures and the runtime, after which a
  // precompiled header gains nothing.
  Compilation compilation{
      source, {}, {architecture, "-std=c++20", "-default-device", "--minimal"}, gives_ptx};
  // The cache that NVRTC has from 12.9 would start the driver, and only repeat ours.
  if (nvrtc.version >= std::array{12, 9}) compilation.options.emplace_back("--no-cache");
  if (const int limit = hardware_of(target).capability; !target.limits.empty() && limit < known)
    compilation.options.push_back(fmt::format("-DCUPOLA_CAPABILITY={}", limit));
  // NVRTC sees only the headers that are in the key, so the key cannot miss one.
  add_included(source, compilation.headers);

  const Cache cache("kernels");
  std::string key = fmt::to_string(fmt::join(nvrtc.version, "."));
  Json::to_cbor(compilation, key);
  if (std::optional<std::string> cubin = cache.find(key)) return std::move(*cubin);
  std::string cubin = call_worker(compilation).cubin(source);
  cache.store(key, cubin);
  return cubin;
}

}  // namespace cupola::cuda
