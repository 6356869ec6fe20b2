#pragma once

#include "cuda/driver/gpu.h"
#include "ir/fourier.h"

namespace cupola::cuda {

/// The parameters of a step that is the IR's `fourier` on the last one to three axes. The operands
/// are the dense input, the dense result and the workspace. "to_real" overwrites its input.
struct CufftCall {
  static constexpr const char* kKind = "cuda.cufft";

  DType dtype = DType::f32;
  std::string transform;
  Expr batch;
  Shape lengths;   ///< That of a real axis is its whole length.
  Expr workspace;  ///< In bytes. If the batch needs more, it goes in parts.

  /// How many floats one transform reads, and how many it writes.
  [[nodiscard]] std::array<Expr, 2> floats() const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CufftCall, dtype, transform, batch, lengths, workspace)

/// What a call of constant sizes needs for its whole batch.
int64_t cufft_workspace(Gpu& gpu, const CufftCall& call);

std::shared_ptr<const Task> prepare_cufft(Gpu& gpu, const Step& step, const Bindings& sizes);

}  // namespace cupola::cuda
