#pragma once

// A key that a mask hides still has a say: it or its value may be NaN, or its score may outweigh a
// finite fill. Nearly always none does, and the largest norms of the operands' rows prove it.
//
// So before a long attention, one kernel takes those norms, and another gives each tile of queries
// a range of keys: from the first that it is shown to the last, or all if the norms prove nothing.

#include "cuda/tactics/attention/tiling.h"
#include "plan/emitter.h"

namespace cupola::cuda {

/// Whether ranges are right for an attention, and likely to save more than they cost. The tuner
/// cannot tell, as its random masks hide no whole tile.
bool suits_ranges(const Problem& problem, const Node& attention, const MaskLayout& mask);

/// Adds those kernels. The ranges are [batch, head, tile], for tiles of this many queries.
Emitter::Strided find_ranges(Emitter& emitter, const Node& attention, int tile);

}  // namespace cupola::cuda
