#pragma once

// Which of the work on an attention's scores goes into its edit, and so into its kernel.

#include "ir/graph.h"

namespace cupola {

class Edits {
 public:
  /// An attention's `edit`, with its terms as values of the graph.
  struct Edit {
    Graph graph;
    Values terms;
  };

  /// For `scores` of the shape [batch, heads, queries, keys], which start as the matmul `products`.
  Edits(const Graph& graph, Value products, Shape scores);

  /// The work up to `end`, unless it is too much.
  [[nodiscard]] std::optional<Edit> up_to(Value end) const;

  /// Whether a bias is large, and little work on positions and on tensors that are far smaller.
  [[nodiscard]] bool is_better_computed(Value bias) const;

 private:
  enum class Kind : uint8_t { term, positional, computed, scores };

  [[nodiscard]] Kind kind_of(Value value) const;
  /// Whether `value` has an element for each query and key.
  [[nodiscard]] bool is_wide(Value value) const;

  const Graph& graph_;
  Value products_;
  Shape scores_;
  std::vector<Kind> kinds_;
};

/// The matmul that `end` is elementwise work on, if nothing else reads that or any of the work.
std::optional<Value> products_under(const Graph& graph, const std::vector<Values>& users,
                                    Value end);

}  // namespace cupola
