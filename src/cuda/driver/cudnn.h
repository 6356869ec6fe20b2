#pragma once

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

int64_t cudnn_version();

/// For a step of kind "cuda.cudnn".
std::shared_ptr<const Task> prepare_cudnn(Gpu& gpu, const Step& step, const Bindings& sizes);

}  // namespace cupola::cuda
