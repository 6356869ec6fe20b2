#pragma once

#include "base/type.h"

namespace cupola::cpu {

/// Which input pixels a convolution reads for each output pixel. Pixels are numbered in row-major
/// order across the batch, and so are the taps of the filter.
class Window {
 public:
  static constexpr int64_t kPadding = -1;

  /// From the parameters of a convolution step.
  Window(const Json& parameters, const Bindings& sizes);

  /// Gives each tap's input pixel, or kPadding.
  void find_sources(int64_t pixel, std::span<int64_t> sources) const;

  [[nodiscard]] int64_t pixels() const { return pixels_; }
  [[nodiscard]] int64_t taps() const { return std::ssize(tap_offsets_); }
  /// Whether each pixel reads the same pixel of the input, and no other.
  [[nodiscard]] bool is_pointwise() const;

 private:
  struct Axis {
    int64_t input, output, filter, stride, padding, dilation;
  };

  std::vector<Axis> axes_;  ///< The spatial ones, innermost first.
  Ints tap_offsets_;        ///< From the first tap's pixel.
  int64_t pixels_;
};

}  // namespace cupola::cpu
