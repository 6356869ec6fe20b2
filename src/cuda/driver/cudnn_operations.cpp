#include "cuda/driver/cudnn_operations.h"

#include <algorithm>

#include "base/check.h"

namespace cupola::cuda::cudnn {
namespace {

constexpr int64_t kFirstIntermediate = 100;

cudnnDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::f16: return CUDNN_DATA_HALF;
    case DType::bf16: return CUDNN_DATA_BFLOAT16;
    case DType::f32: return CUDNN_DATA_FLOAT;
    case DType::f64: return CUDNN_DATA_DOUBLE;
    default: fail<DeviceError>("cuDNN cannot convolve {}", long_name(dtype));
  }
}

/// cuDNN's engines need two spatial axes or three, so a lone one gets another before it.
CudnnCall with_two_axes_or_more(CudnnCall call) {
  if (call.strides.size() > 1) return call;
  for (Shape* shape : {&call.x, &call.filter, &call.result}) shape->insert(shape->begin() + 1, 1);
  call.padding.insert(call.padding.begin(), 0);
  call.strides.insert(call.strides.begin(), 1);
  call.dilations.insert(call.dilations.begin(), 1);
  return call;
}

/// cuDNN lists the channel axis second, wherever it lies in memory.
Ints channels_second(const Shape& axes) {
  Ints sizes = evaluate(axes);
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  return sizes;
}

Descriptor tensor(int64_t id, DType dtype, const Shape& shape) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, channels_second(shape))
      .set(CUDNN_ATTR_TENSOR_STRIDES, channels_second(dense_strides(shape)))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kAlignment)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, id >= kFirstIntermediate)
      .finalize();
}

Descriptor convolution(const CudnnCall& call, const Descriptor& result) {
  const Descriptor window =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(compute_type(call.dtype)))
          .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
          .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{std::ssize(call.strides)})
          .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, evaluate(call.padding))
          .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, evaluate(call.padding))
          .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, evaluate(call.strides))
          .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, evaluate(call.dilations))
          .finalize();
  Descriptor operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, tensor(0, call.dtype, call.x))
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, tensor(1, call.dtype, call.filter))
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, result)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, window);
  const auto scale = [&](auto one, auto zero) {
    return operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, one)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, zero)
        .finalize();
  };
  return call.dtype == DType::f64 ? scale(1.0, 0.0) : scale(1.0F, 0.0F);
}

/// An operation that still lacks its first operand and its result.
Descriptor pointwise(const CudnnCall& call, cudnnPointwiseMode_t mode) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(compute_type(call.dtype)));
  if (mode == CUDNN_POINTWISE_RELU_FWD) {
    function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN);
    if (call.ceiling > 0) function.set(CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP, call.ceiling);
  }
  return Descriptor(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 1.0F)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, 1.0F);
}

std::vector<Descriptor> epilogue(const CudnnCall& call) {
  std::vector<Descriptor> operations;
  const auto add = [&](int64_t id, const Shape& shape) {
    operations.push_back(
        pointwise(call, CUDNN_POINTWISE_ADD)
            .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, tensor(id, call.dtype, shape)));
  };
  Shape channels(call.result.size(), 1);
  channels.back() = call.result.back();
  if (call.residual) add(4, call.result);
  if (call.bias) add(3, channels);
  if (call.relu) operations.push_back(pointwise(call, CUDNN_POINTWISE_RELU_FWD));
  return operations;
}

std::vector<Descriptor> operations(const CudnnCall& call) {
  std::vector<Descriptor> chain = epilogue(call), results;
  for (int64_t i = 0; i < std::ssize(chain); ++i) {
    results.push_back(tensor(kFirstIntermediate + i, compute_type(call.dtype), call.result));
  }
  results.push_back(tensor(2, call.dtype, call.result));
  for (size_t i = 0; i < chain.size(); ++i) {
    chain[i]
        .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, results[i])
        .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, results[i + 1])
        .finalize();
  }
  chain.insert(chain.begin(), convolution(call, results[0]));
  return chain;
}

}  // namespace

Descriptor operation_graph(cudnnHandle_t handle, const CudnnCall& call) {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations(with_two_axes_or_more(call)))
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
      .finalize();
}

}  // namespace cupola::cuda::cudnn
