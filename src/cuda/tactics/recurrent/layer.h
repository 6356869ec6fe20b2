#pragma once

// What the two tactics for a recurrence share: the layer as kernels/recurrent/layer.cuh takes it.

#include "cuda/jit/functor.h"

namespace cupola::cuda {

struct RecurrentLayer {
  /// None unless the region's anchor is a recurrence.
  static std::optional<RecurrentLayer> of(const Problem& problem);

  /// Whether the hidden states are rounded for the product.
  [[nodiscard]] bool is_coarse() const { return is_half(dtype) || tf32; }

  /// For a Config.
  [[nodiscard]] std::vector<Constant> constants() const;

  Value anchor;
  DType dtype;
  std::string cell;
  bool tf32;
  bool is_returned;  ///< Whether its region writes a result of the call.
  int gates, directions, width, pitch;
  Expr steps, batch;
};

/// The members of a kernel's Layer, in order.
struct RecurrentOperands {
  /// Pads what needs it. The next steps must write the `result`.
  RecurrentOperands(const RecurrentLayer& layer, Emitter& emitter, Emitter::User user);

  Operand given, weights, bias, initial, result;
  Shape sizes;
};

}  // namespace cupola::cuda
