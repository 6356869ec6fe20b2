#pragma once

// What a model does to its attention scores, between the matmul that makes them and the softmax.

#include "ir/masking.h"
#include "passes/masks.h"

namespace cupola {

/// Values of the old graph.
struct Scores {
  /// A `mul`, `div`, `add`, `sub`, `where` or `cast`, and which of its operands is the scores.
  struct Edit {
    Value value;
    size_t side;
  };

  Value matmul;
  Value start = matmul;          ///< What the edits start from: any elementwise work on that.
  std::vector<Edit> edits = {};  ///< In the order that they apply.
  bool is_safe = false;          ///< Whether a row of -inf gives zeros.
};

/// Follows `probabilities` back through one softmax over the keys, and the edits before it, to a
/// matmul. Nothing else may read anything on the way.
std::optional<Scores> find_scores(const Graph& graph, const std::vector<Values>& users,
                                  Value probabilities);

/// What attention needs to have the same effect as the edits. Values of the new graph.
struct Scoring {
  Value query;  ///< As [batch, heads, queries, depth].
  double scale = 1;
  bool is_causal = false;
  Masking masking = {.is_safe = false};
};

/// Folds the edits into `scoring`, if they can be. Those up to the last that is no scale, bias or
/// mask become the attention's own edit.
std::optional<Scoring> fold_edits(Rewriter& b, const Graph& graph, const Scores& scores,
                                  Masks& masks, const PassContext& context, Scoring scoring);

}  // namespace cupola
