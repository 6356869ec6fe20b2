#include "cuda/driver/tensor_map.h"

#include <algorithm>
#include <climits>

#include "base/check.h"
#include "cuda/driver/driver.h"

namespace cupola::cuda {

MapEncoder::MapEncoder(const TensorMap& map, const Bindings& sizes)
    : operand_(map.operand),
      dtype_(map.dtype == DType::f16    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
             : map.dtype == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                        : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) {
  const int64_t row_bytes = map.box.at(0) * size_of(map.dtype);
  swizzle_ = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
             : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                               : CU_TENSOR_MAP_SWIZZLE_32B;
  for (size_t axis = 0; axis < map.box.size(); ++axis) {
    const int64_t size = map.sizes.at(axis).evaluate(sizes);
    require<DeviceError>(size <= INT_MAX,
                         "an axis of {} elements is more than this engine can copy", size);
    sizes_.push_back(std::max<int64_t>(size, 1));  // An empty tensor has no blocks to read it.
    strides_.push_back(map.strides.at(axis).evaluate(sizes) * size_of(map.dtype));
    box_.push_back(map.box[axis] * map.steps.at(axis));
    steps_.push_back(map.steps[axis]);
  }
}

void MapEncoder::encode(CUtensorMap& map, void* address) const {
  CUPOLA_CU(cuTensorMapEncodeTiled, &map, dtype_, sizes_.size(), address, sizes_.data(),
            strides_.data() + 1, box_.data(), steps_.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle_, CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace cupola::cuda
