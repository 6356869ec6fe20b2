#pragma once

#include "cuda/driver/cudnn_backend.h"
#include "cuda/driver/library_calls.h"

namespace cupola::cuda::cudnn {

/// The operation graph of a call whose sizes are constants, in the order that the precompiled
/// engines match: convolution, residual, bias, relu. A tensor's id is its place among the operands.
Descriptor operation_graph(cudnnHandle_t handle, const CudnnCall& call);

}  // namespace cupola::cuda::cudnn
