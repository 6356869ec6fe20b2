#pragma once

// Two matmuls by weights, with the scalar work between and after them, as one kernel. chain.cpp
// finds them, and each form of the kernel has a file that tiles and instantiates it.

#include "cuda/jit/columnwise.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

struct Chain {
  DType dtype;  ///< Of the input. In eight bits, the atoms tell the other operands' types.
  const Atom *first_atom, *second_atom;
  int depth, width, columns;
  Values first;       ///< For each sum of the activation, its weights [width, depth].
  Value second;       ///< [columns, width]
  Columnwise hidden;  ///< Up to its quantising, if it has eight bits.

  Columnwise result = {};
  Value finished = 0;  ///< What `result` gives. The epilogue makes the outputs of it.
  Values outputs = {};

  Expr batches = 1, rows = 0;
  Value input = 0;  ///< [batches, rows, depth], with the last two swapped if `transposed_input`.
  bool transposed_input = false, transposed_result = false;
  /// Whether a tile's results would lie where its input does, and no other tile reads there.
  bool keeps_place = false;

  [[nodiscard]] int sums() const { return static_cast<int>(first.size()); }
  [[nodiscard]] double input_bytes(const Bindings& usual) const;
  [[nodiscard]] Expr tiles(int height) const { return batches * ceil_div(rows, height); }
  /// The first layer's weights, `padded` wide, with `piece` columns of each sum in turn.
  Value first_in_pieces(Builder& b, int padded, int piece, Expr padded_depth) const;

  /// The members of a Config that both forms have, after those `given`.
  [[nodiscard]] std::vector<Constant> constants(std::vector<Constant> given,
                                                const Footprint& footprint) const;
  /// Defines the struct Epilogue, on runs up to `widest` long.
  std::string print_epilogue(Instantiation& text, int64_t widest) const;
};

/// Reorders the depth of weights for a left factor of which each lane holds runs `run` long.
Value for_runs_of(Builder& b, Value weights, int64_t run);

std::vector<Proposal> propose_wgmma_chains(const Chain& chain, const Problem& problem,
                                           Emitter& scratch);
void build_wgmma_chain(const Chain& chain, const Json& config, const Target& target,
                       Emitter& emitter);

std::vector<Proposal> propose_mma_chains(const Chain& chain, const Problem& problem,
                                         const Emitter& scratch);
void build_mma_chain(const Chain& chain, const Json& config, const Target& target,
                     Emitter& emitter);

}  // namespace cupola::cuda
