#pragma once

#include "runtime/plan.h"

namespace cupola::cuda {

/// A kernel's cubin, from the disk cache or from NVRTC. It needs no GPU.
std::string compile_kernel(const std::string& source, const Target& target);

}  // namespace cupola::cuda
