#pragma once

// The work on whole rows that makes a product's input, as kernels/gemv/input.cuh takes it.

#include "cuda/tactics/gemv/layers.h"

namespace cupola::cuda::gemv {

/// The most runs of a row that a thread holds.
constexpr int64_t kMostRuns = 8;

/// A program whose rows are the input's. Its last store is the input, and any others are the
/// layers' `stored_before`.
struct Prologue {
  Subgraph subgraph;
  Program program;
};

/// None if a row needs more than itself.
std::optional<Prologue> find_prologue(const Emitter& emitter, const Layers& layers);

/// Defines the struct Prologue, in which a `team` of the block's `threads` takes a row, and returns
/// it as an argument.
std::string print_prologue(Instantiation& text, const Prologue& prologue, const Layers& layers,
                           int threads, int team);

}  // namespace cupola::cuda::gemv
