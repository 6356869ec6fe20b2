#pragma once

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

int64_t cublaslt_version();

/// For a step of kind "cuda.cublaslt".
std::shared_ptr<const Task> prepare_cublaslt(Gpu& gpu, const Step& step, const Bindings& sizes);

}  // namespace cupola::cuda
