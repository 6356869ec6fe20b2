#pragma once

// Which release of CUDA this process uses, and where its libraries are. One build serves 12 and 13.

#include <filesystem>
#include <vector>

#include "cuda/driver/library.h"

namespace cupola::cuda {

constexpr int kOldestCuda = 12, kNewestCuda = 13;

/// What Python knows of the installation. Set it before any library is used.
struct Wheels {
  /// The `nvidia` folders of NVIDIA's wheels, which hold the versions that PyTorch would load.
  std::vector<std::filesystem::path> folders;
  int pytorch_cuda = 0;  ///< The major release that PyTorch is built for, if any.
};
Wheels& wheels();

/// PyTorch's. Without that, the newest that the driver can run and whose libraries are installed.
int cuda_major();

enum class Component : uint8_t { nvrtc, cublaslt, cudnn, cufft };

/// Throws DeviceError, which says what to install.
Library open_component(Component component);

/// Throws DeviceError if there is no driver, or if it is too old for cuda_major().
void check_driver();

}  // namespace cupola::cuda
