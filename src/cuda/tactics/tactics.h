#pragma once

// The CUDA tactics. Each is one file here, and one line in the list in cuda/backend.cpp.

#include "plan/tactic.h"

namespace cupola::cuda {

extern const Tactic kGenerated;  ///< A kernel printed from the region's scalar program.
extern const Tactic kProduct;    ///< Our own matmul and convolution.
extern const Tactic kAttention;
extern const Tactic kCublasLt;
extern const Tactic kCudnn;
extern const Tactic kScan, kSort, kScatter;

}  // namespace cupola::cuda
