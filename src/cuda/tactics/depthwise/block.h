#pragma once

// A depthwise convolution and the layers on either side, as kernels/depthwise/ takes them.

#include "cuda/tactics/depthwise/tiling.h"

namespace cupola::cuda {

struct DepthwiseBlock {
  DepthwiseWork work;
  Value expanded, filtered;  ///< What the filter reads, and its result after the activation.
  Value inner = 0,
        outer = 0;         ///< What the activations give: those, or what they are quantised from.
  Factors expansion = {};  ///< With none, the left factor is the channels themselves.
  int64_t input_run = 0;   ///< How many elements of that factor move together.
  Value projection = 0;    ///< Its weights.

  std::optional<Value> zero_point = {};  ///< One byte, which pads the filter's input.
  bool is_centred = false;               ///< Whether it is still to be added to `expanded`.
};

std::optional<DepthwiseBlock> find_depthwise_block(const Region& region, Emitter& emitter);

}  // namespace cupola::cuda
