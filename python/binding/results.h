#pragma once

#include "tensor.h"

namespace cupola::python {

/// Makes a call's output tensors. PyTorch makes them, rather than adopting ours through DLPack,
/// because its allocator silently ignores record_stream() on a tensor that it adopted.
class Results {
 public:
  /// `samples` has the dtype and device of each output that overwrites no input.
  Results(const Plan& plan, const std::vector<nb::object>& samples, DLDevice device);

  /// Appends the address of every output to `addresses`, which holds those of the inputs.
  nb::tuple allocate(const Bindings& sizes, std::vector<void*>& addresses) const;

 private:
  struct Output {
    std::optional<int> overwritten;  ///< The input. Such an output has nothing else.
    Shape shape;
    nb::object new_empty, dtype;
    nb::object static_arguments;  ///< What arguments() always gives, if the shape is static.
  };

  static nb::tuple arguments(const Output& output, const Bindings& sizes);

  std::vector<Output> outputs_;
  int fresh_ = 0, gpu_;
  /// Inductor's own allocation. It skips the dispatcher, and so saves 2 µs of the 10 that a call
  /// may take, but it serves only the current GPU. Null on the CPU.
  nb::object empty_strided_, current_gpu_;
};

}  // namespace cupola::python
