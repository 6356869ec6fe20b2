#pragma once

#include <filesystem>
#include <vector>

namespace cupola::cuda {

/// The `nvidia` folders of NVIDIA's wheels, where libraries are looked for before the system's
/// path. They hold the versions that PyTorch would load. Set this before any library is used.
std::vector<std::filesystem::path>& wheel_folders();

}  // namespace cupola::cuda
