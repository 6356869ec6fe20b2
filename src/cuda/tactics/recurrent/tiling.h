#pragma once

// How the kernel of recurrent/resident.cuh divides a layer among blocks, warps and memories.

#include "cuda/tactics/recurrent/layer.h"

namespace cupola::cuda {

/// A config. kernels/recurrent explains the words.
struct RecurrentTiling {
  int units, batch;     ///< Of a block.
  int down, along;      ///< Its warps.
  bool through_memory;  ///< Otherwise a team is one block, or a cluster.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecurrentTiling, units, batch, down, along, through_memory)

/// What follows from a tiling.
struct RecurrentBlock {
  RecurrentBlock(const RecurrentLayer& layer, const RecurrentTiling& tiling, const Target& target);

  const Atom* atom;  ///< Null for plain FMAs.
  int team, tiles, spans, at_once, cells_a_thread, in_flight;
  int held, stashed;
  bool fits;
  SharedLayout shared;
  Footprint footprint{};
};

/// The tilings that are worth a try, the best first.
std::vector<Proposal> recurrent_tilings(const RecurrentLayer& layer, const Problem& problem);

}  // namespace cupola::cuda
