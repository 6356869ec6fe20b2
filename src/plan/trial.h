#pragma once

// Runs plans on made-up inputs, to time them and to compare their results.

#include "runtime/executable.h"

namespace cupola {

/// Some elements of each output, from all over it.
using Samples = std::vector<std::vector<double>>;

/// Random inputs and room for the outputs, on the device, for plans of one signature.
class Trial {
 public:
  /// `scales` bound the magnitudes of the float inputs. Integers are zero, a valid index.
  Trial(Device& device, const Plan& signature, const std::vector<double>& scales);

  /// An input's device memory, for a plan that takes it as a weight.
  [[nodiscard]] std::string_view input(size_t index) const;

  /// Runs once, on outputs that are spoilt first so that any left unwritten show.
  Samples sample(const Executable& executable);
  /// The same, with a NaN at the start of the float input `input`.
  Samples sample_with_nan(const Executable& executable, size_t input);

  /// Microseconds a run, with runs back to back as in a recorded call. Gives up on precision for
  /// a plan that is far slower than `to_beat`.
  double time(const Executable& executable, double to_beat);

 private:
  struct Tensor {
    DType dtype;
    int64_t elements;
    Memory memory;
  };

  std::vector<Launch> launches(const Executable& executable);
  void tile(const Tensor& tensor, std::string_view pattern);
  std::vector<double> read_back(const Tensor& tensor);

  Device& device_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<void*> arguments_;
  Memory arena_;
  int64_t arena_bytes_ = -1;
};

}  // namespace cupola
