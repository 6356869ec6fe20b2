#include "cuda/driver/toolkit.h"

#include <cstdlib>

#include "base/check.h"
#include "base/fork.h"
#include "cuda/driver/driver.h"

namespace cupola::cuda {
namespace {

/// 12040 for CUDA 12.4.
int driver_version() {
  int version = 0;
  CUPOLA_CU(cuDriverGetVersion, &version);
  return version;
}

Library open_component(Component component, int major) {
  const auto open = [&](const std::string& file, const std::string& wheel) {
    return Library(file.c_str(), fmt::format("Install it: pip install {}", wheel).c_str());
  };
  // From CUDA 13 on, a wheel's name has no suffix.
  const std::string release = major == 12 ? "-cu12" : fmt::format("~={}.0", major);
  switch (component) {
    case Component::nvrtc:
      return open(fmt::format("libnvrtc.so.{}", major), "nvidia-cuda-nvrtc" + release);
    case Component::cublaslt:
      return open(fmt::format("libcublasLt.so.{}", major), "nvidia-cublas" + release);
    case Component::cudnn: return open("libcudnn.so.9", fmt::format("nvidia-cudnn-cu{}", major));
    case Component::cufft:  // Its own releases are one behind CUDA's.
      return open(fmt::format("libcufft.so.{}", major - 1),
                  major == 12 ? "nvidia-cufft-cu12" : fmt::format("nvidia-cufft~={}.0", major - 1));
  }
  fail("an unknown component");
}

bool is_installed(Component component, int major) try {
  open_component(component, major);
  return true;
} catch (const DeviceError&) {
  return false;
}

int newest_for_driver() try {
  return std::clamp(driver_version() / 1000, kOldestCuda, kNewestCuda);
} catch (const DeviceError&) {
  return kNewestCuda;  // Kernels can be compiled with no driver.
}

int find_major() {
  if (wheels().pytorch_cuda != 0) return wheels().pytorch_cuda;
  const int newest = newest_for_driver();
  for (Component component : {Component::cublaslt, Component::nvrtc}) {
    for (int major = newest; major >= kOldestCuda; --major) {
      if (is_installed(component, major)) return major;
    }
  }
  return newest;
}

}  // namespace

Wheels& wheels() {
  static Wheels wheels;
  return wheels;
}

int cuda_major() {
  const NoFork no_fork;  // A child would wait for ever for a static that is being made.
  static const int major = find_major();
  return major;
}

Library open_component(Component component) {
  const char* chosen = component == Component::nvrtc ? std::getenv("CUPOLA_NVRTC") : nullptr;
  if (chosen && *chosen) return {chosen, "CUPOLA_NVRTC must be the path of NVRTC's library."};
  return open_component(component, cuda_major());
}

void check_driver() {
  // Graphs need 12.4 for conditional nodes. Within a major release, any driver runs any cubin.
  const bool is_oldest = cuda_major() <= kOldestCuda;
  const int version = driver_version();
  if (version >= (is_oldest ? 12040 : 1000 * cuda_major())) return;
  fail<DeviceError>(
      "the NVIDIA driver is for CUDA {}.{}, which is too old for Cupola with CUDA {}. Install a "
      "driver of release {} or later{}.",
      version / 1000, version % 1000 / 10, cuda_major(), is_oldest ? 550 : 580,
      version >= 12040 ? ", or a build of PyTorch for CUDA 12" : "");
}

}  // namespace cupola::cuda
