#pragma once

// cuDNN's backend API, in which everything is a descriptor with typed attributes.

#include <cudnn_graph.h>

#include <memory>
#include <vector>

#include "cuda/driver/library.h"

namespace cupola::cuda::cudnn {

const Library& library();
/// Throws DeviceError, with cuDNN's own reason, unless `status` is success.
void check(cudnnStatus_t status, const char* call);

/// Calls a cuDNN function, and throws if it fails.
#define CUPOLA_CUDNN(name, ...)                                                                    \
  ::cupola::cuda::cudnn::check(CUPOLA_FUNCTION(::cupola::cuda::cudnn::library, name)(__VA_ARGS__), \
                               #name)

// clang-format off
constexpr auto tag(bool /*value*/)                        { return CUDNN_TYPE_BOOLEAN; }
constexpr auto tag(int64_t /*value*/)                     { return CUDNN_TYPE_INT64; }
constexpr auto tag(float /*value*/)                       { return CUDNN_TYPE_FLOAT; }
constexpr auto tag(double /*value*/)                      { return CUDNN_TYPE_DOUBLE; }
constexpr auto tag(void* /*value*/)                       { return CUDNN_TYPE_VOID_PTR; }
constexpr auto tag(cudnnHandle_t /*value*/)               { return CUDNN_TYPE_HANDLE; }
constexpr auto tag(cudnnDataType_t /*value*/)             { return CUDNN_TYPE_DATA_TYPE; }
constexpr auto tag(cudnnConvolutionMode_t /*value*/)      { return CUDNN_TYPE_CONVOLUTION_MODE; }
constexpr auto tag(cudnnPointwiseMode_t /*value*/)        { return CUDNN_TYPE_POINTWISE_MODE; }
constexpr auto tag(cudnnNanPropagation_t /*value*/)       { return CUDNN_TYPE_NAN_PROPOGATION; }
constexpr auto tag(cudnnBackendHeurMode_t /*value*/)      { return CUDNN_TYPE_HEUR_MODE; }
constexpr auto tag(cudnnBackendKnobType_t /*value*/)      { return CUDNN_TYPE_KNOB_TYPE; }
constexpr auto tag(cudnnBackendNumericalNote_t /*value*/) { return CUDNN_TYPE_NUMERICAL_NOTE; }
constexpr auto tag(cudnnBackendBehaviorNote_t /*value*/)  { return CUDNN_TYPE_BEHAVIOR_NOTE; }
// clang-format on

/// A shared reference to a descriptor, which keeps alive those that it was given as attributes.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type);
  [[nodiscard]] cudnnBackendDescriptor_t get() const;

  template <class T>
  Descriptor& set(Name name, const T& value) {
    return write(name, tag(value), 1, &value);
  }
  template <class T>
  Descriptor& set(Name name, const std::vector<T>& values) {
    return write(name, tag(T{}), std::ssize(values), values.data());
  }
  Descriptor& set(Name name, const Descriptor& part) { return set(name, std::vector{part}); }
  Descriptor& set(Name name, const std::vector<Descriptor>& parts);
  /// Checks the attributes, and makes them read-only. This is where cuDNN does its work.
  Descriptor& finalize();

  template <class T>
  [[nodiscard]] T value(Name name) const {
    T value{};
    (void)read(name, tag(value), 1, &value);
    return value;
  }
  /// These take a limit, because some attributes, such as knobs, report a length of 0 if asked.
  template <class T>
  [[nodiscard]] std::vector<T> values(Name name, int64_t most) const {
    std::vector<T> values(most);
    values.resize(read(name, tag(T{}), most, values.data()));
    return values;
  }
  [[nodiscard]] std::vector<Descriptor> parts(Name name, cudnnBackendDescriptorType_t type,
                                              int64_t most) const;

 private:
  struct Owner;

  Descriptor& write(Name name, cudnnBackendAttributeType_t type, int64_t count, const void* from);
  /// Returns how many it read.
  [[nodiscard]] int64_t read(Name name, cudnnBackendAttributeType_t type, int64_t count,
                             void* to) const;

  std::shared_ptr<Owner> owner_;
};

}  // namespace cupola::cuda::cudnn
