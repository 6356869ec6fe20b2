#pragma once

// The work on whole rows that makes a product's input, as kernels/gemv/input.cuh takes it.

#include "cuda/tactics/gemv/layers.h"

namespace cupola::cuda::gemv {

/// A program whose rows are the input's. Its last store is the input, and any others are the
/// layers' `stored_before`.
struct Prologue {
  Subgraph subgraph;
  Program program;
};

/// None if a row needs more than itself.
std::optional<Prologue> find_prologue(const Emitter& emitter, const Layers& layers);

/// How many of a block's `threads` should take a row, so that all the `rows` go side by side if
/// they can. 0 if even the whole block cannot hold one.
int team_for(int threads, int64_t rows, int64_t depth);

/// Adds a kernel that only computes the input, and gives where that then lies.
Operand compute_apart(Emitter& emitter, const Prologue& prologue, const Layers& layers);

/// Defines the struct Prologue, in which a `team` of the block's `threads` takes a row, and returns
/// it as an argument.
std::string print_prologue(Instantiation& text, const Prologue& prologue, const Layers& layers,
                           int threads, int team);

}  // namespace cupola::cuda::gemv
