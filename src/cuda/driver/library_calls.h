#pragma once

// The parameters of library steps, as engine files hold them: a field keeps its name and meaning.

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

constexpr int64_t kMaxLibraryWorkspace = int64_t{32} << 20;

/// How a library is to carry out a call.
struct LibraryChoice {
  /// If it is null, or cannot serve the sizes at hand, the library's heuristics choose.
  Json algorithm = nullptr;
  /// The bytes at the step's last operand, which is absent if there are none.
  int64_t workspace = kMaxLibraryWorkspace;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LibraryChoice, algorithm, workspace)

/// A batch of matrices with `k` columns. Strides are in elements.
struct CublasLtMatrix {
  bool transposed = false;  ///< Whether columns are contiguous, rather than rows.
  Expr leading;             ///< From one contiguous run to the next.
  Expr batch_stride;
  int64_t alignment = kAlignment;  ///< In bytes, of every matrix's first element at all sizes.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CublasLtMatrix, transposed, leading, batch_stride, alignment)

/// result[batch, m, n] = relu(a[batch, m, k] by b[batch, n, k] + bias[n] + residual). The operands
/// are a, b, result, then those present of bias, residual and workspace. All but a and b are dense
/// and start aligned to kAlignment. `k` is never zero.
struct CublasLtCall {
  static constexpr const char* kKind = "cuda.cublaslt";

  DType dtype = DType::f32;
  bool tf32 = false;
  Expr batch, m, n, k;
  CublasLtMatrix a, b;
  bool bias = false, residual = false, relu = false;
  LibraryChoice choice;  ///< An algorithm is its config attributes, by name.
  /// Whether the result of 16-bit factors is float32. It then has no epilogue. Absent, it is false.
  bool widens = false;
  /// Only for factors of FP8: the dtype of the result and the bias. Their product is first
  /// multiplied by one float32 or two, which are the last operands before the workspace.
  DType scaled_to = DType::f32;
  bool has_two_scales = false;

  [[nodiscard]] DType result_dtype() const {
    return is_fp8(dtype) ? scaled_to : widens ? compute_type(dtype) : dtype;
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(CublasLtCall, dtype, tf32, batch, m, n, k, a, b,
                                                bias, residual, relu, choice, widens, scaled_to,
                                                has_two_scales)

/// result = relu(convolution(x, filter) + bias + residual), channels last. The operands are x,
/// filter, result, then those present of bias, residual and workspace, all dense and aligned to
/// kAlignment. A residual or a relu needs a bias. The channel counts imply the groups.
struct CudnnCall {
  static constexpr const char* kKind = "cuda.cudnn";

  DType dtype = DType::f32;
  bool tf32 = false;
  Shape x, filter, result;
  Shape padding, strides, dilations;
  bool bias = false, residual = false, relu = false;
  double ceiling = 0;    ///< The relu's upper limit; 0 for none.
  LibraryChoice choice;  ///< An algorithm is {"engine": index, "knobs": [[type, value], ...]}.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CudnnCall, dtype, tf32, x, filter, result, padding, strides,
                                   dilations, bias, residual, relu, ceiling, choice)

/// Up to `count` choices that can run a call at `sizes`, best first by the library's heuristics.
/// All are deterministic, and accumulate in float32 or better.
std::vector<LibraryChoice> suggest(Gpu& gpu, const CublasLtCall& call, const Bindings& sizes,
                                   int count);
std::vector<LibraryChoice> suggest(Gpu& gpu, const CudnnCall& call, const Bindings& sizes,
                                   int count);

}  // namespace cupola::cuda
