#pragma once

// What a kernel for few rows takes of a run: the products of one input, the work on whole rows
// before them, and the norms of heads, scalar work and scatters after them.

#include "cuda/tactics/gemv/matrix.h"
#include "cuda/tactics/gemv/members.h"

namespace cupola::cuda::gemv {

/// With more rows than this at the usual sizes, a product is no longer bound by its weights.
constexpr int64_t kMostRows = 32;

struct Layers {
  Value input;
  Expr rows;
  int64_t depth;
  std::map<Value, Matrix> matrices;  ///< By product. They have one format.
  std::vector<Member> members;
  /// The run's outputs that are made on the way to the input, as a residual is between two norms.
  Values stored_before;

  [[nodiscard]] const Format& format() const { return matrices.begin()->second.format; }
  /// How many rows of weights the members read.
  [[nodiscard]] int64_t lines() const;
  /// The lines of a head in all the members that take norms of those, or 0 if none does.
  [[nodiscard]] int64_t head() const;
};

/// None if the run has another structure, or is better left to other tactics.
std::optional<Layers> find_layers(const Problem& problem, Emitter& emitter);

/// Whether that might find some in a longer run which starts with this one.
bool may_grow_into_layers(const Problem& problem);

}  // namespace cupola::cuda::gemv
