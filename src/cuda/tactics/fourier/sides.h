#pragma once

// The scalar work on either side of a transform along one axis, printed as the functors of
// kernels/fourier/stockham.cuh. Each is over the indices `line` and `point`.

#include "cuda/jit/parts.h"

namespace cupola::cuda {

class Side {
 public:
  /// Computes the operand of `transform`.
  static Side before(const Emitter& emitter, Value transform);
  /// Stores `roots`. They are scalar work on the result of `transform`, or on its real and its
  /// imaginary parts with their axes in any order. None if they are anything else.
  static std::optional<Side> after(const Emitter& emitter, Value transform, const Values& roots);

  /// Whether a line's points lie far apart in some tensor, so that lines best move side by side.
  [[nodiscard]] bool is_across() const;

  /// Defines the struct `name`, and returns it as an argument.
  std::string print(Instantiation& text, std::string_view name) const;

 private:
  Side(Part part, DType dtype, Values roots)
      : part_(std::move(part)), dtype_(dtype), roots_(std::move(roots)) {}

  Part part_;
  DType dtype_;
  Values roots_;
  std::map<int, std::string> supplied_;  ///< The loads of the result, and how to spell them.
};

}  // namespace cupola::cuda
