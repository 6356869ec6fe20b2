#pragma once

#include "cuda/tactics/image/group_norm_tiling.h"

namespace cupola::cuda {

/// Moments [images, groups, parts] in memory.
struct Measured {
  Operand moments;
  Expr parts;
};

/// Adds the kernel that writes a norm's outputs, after one that merges the moments if the tiling
/// asks for it. Only a tiling with a cluster does without `measured`. The config gives the trigger.
void normalize(const GroupedNorm& norm, const GroupNormTiling& t, std::optional<Measured> measured,
               bool backwards, const Json& config, const Problem& problem, Emitter& emitter);

}  // namespace cupola::cuda
