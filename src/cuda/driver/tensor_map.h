#pragma once

// Tensor maps, which tell Hopper's copy engine how to fetch boxes of a tensor.

#include <cuda.h>

#include "base/type.h"

namespace cupola::cuda {

/// Axes go from the innermost, which is contiguous, and whose 32, 64 or 128 bytes in a box are a
/// swizzled row in shared memory. Float32 is rounded to TF32 on the way.
struct TensorMap {
  int operand;  ///< Of the step.
  DType dtype;
  Shape sizes, strides;  ///< In elements.
  Ints box, steps;       ///< A box has `box` elements along an axis, `steps` apart.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TensorMap, operand, dtype, sizes, strides, box, steps)

/// The most that a box may span along an axis, and the longest step.
constexpr int64_t kLongestBox = 256, kLongestBoxStep = 8;

/// A tensor map with its sizes bound.
class MapEncoder {
 public:
  MapEncoder(const TensorMap& map, const Bindings& sizes);

  [[nodiscard]] int operand() const { return operand_; }
  void encode(CUtensorMap& map, void* address) const;

 private:
  int operand_;
  CUtensorMapDataType dtype_;
  CUtensorMapSwizzle swizzle_;
  std::vector<cuuint64_t> sizes_, strides_;
  std::vector<cuuint32_t> box_, steps_;
};

}  // namespace cupola::cuda
