#include "cuda/driver/tensor_map.h"

#include <algorithm>
#include <climits>

#include "base/check.h"
#include "cuda/driver/driver.h"

namespace cupola::cuda {
namespace {

CUtensorMapDataType data_type_of(const TensorMap& map) {
  switch (map.dtype) {
    case DType::e4m3:
    case DType::e5m2:
    case DType::u8:
    case DType::i8: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DType::i32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DType::f16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DType::bf16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    default: return map.rounds ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  }
}

}  // namespace

MapEncoder::MapEncoder(const TensorMap& map, const Bindings& sizes)
    : operand_(map.operand),
      dtype_(data_type_of(map)),
      promotion_(map.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                 : CU_TENSOR_MAP_L2_PROMOTION_NONE),
      box_(map.box.begin(), map.box.end()),
      steps_(map.steps.begin(), map.steps.end()),
      margins_(map.margins.begin(), map.margins.end()) {
  const size_t rank = map.sizes.size();
  const bool has_its_axes = margins_.empty()
                                ? rank > 0 && box_.size() == rank
                                : rank == 4 && box_.size() == 2 && margins_.size() == 4;
  require<EngineFileError>(has_its_axes && map.strides.size() == rank && steps_.size() == rank,
                           "the parts of a tensor map disagree on its axes");
  const int64_t row_bytes = map.box[0] * size_of(map.dtype);
  swizzle_ = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
             : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                               : CU_TENSOR_MAP_SWIZZLE_32B;
  for (size_t axis = 0; axis < rank; ++axis) {
    const int64_t size = map.sizes[axis].evaluate(sizes);
    require<DeviceError>(size <= INT_MAX,
                         "an axis of {} elements is more than this engine can copy", size);
    sizes_.push_back(std::max<int64_t>(size, 1));  // An empty tensor has no blocks to read it.
    strides_.push_back(map.strides[axis].evaluate(sizes) * size_of(map.dtype));
    if (margins_.empty()) box_[axis] *= steps_[axis];
  }
}

void MapEncoder::encode(CUtensorMap& map, void* address) const {
  if (margins_.empty()) {
    CUPOLA_CU(cuTensorMapEncodeTiled, &map, dtype_, sizes_.size(), address, sizes_.data(),
              strides_.data() + 1, box_.data(), steps_.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzle_, promotion_, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  } else {
    CUPOLA_CU(cuTensorMapEncodeIm2col, &map, dtype_, sizes_.size(), address, sizes_.data(),
              strides_.data() + 1, margins_.data(), margins_.data() + 2, box_[0], box_[1],
              steps_.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_, promotion_,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
}

}  // namespace cupola::cuda
