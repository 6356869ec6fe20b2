#pragma once

// How an attention gets from the products of queries and keys to the scores of its softmax.

#include <limits>

#include "ir/graph.h"

namespace cupola {

/// An attention's optional operands and attributes. docs/ir.md gives the meanings.
struct Masking {
  /// What `fill` stands in for where a key is hidden. If for nothing, it is added.
  enum class Replaces : uint8_t { nothing, product, score };

  std::optional<Value> mask = {};  ///< Boolean. It hides a key where it is false.
  std::optional<Value> bias = {};
  bool hides_future = false;
  double fill = -std::numeric_limits<double>::infinity();
  Replaces replaces = Replaces::nothing;
  bool is_safe = true;  ///< Whether a row of -inf gives zeros, and not NaN.
  /// Makes the scores, in place of a bias. Its inputs are the scaled products and the `terms`.
  std::optional<Graph> edit = {};
  Values terms = {};

  static Masking of(const Graph& graph, const Node& attention);
  /// `attention` with this masking in place of its own.
  [[nodiscard]] Node applied_to(Node attention) const;
};
NLOHMANN_JSON_SERIALIZE_ENUM(Masking::Replaces, {{Masking::Replaces::nothing, "nothing"},
                                                 {Masking::Replaces::product, "product"},
                                                 {Masking::Replaces::score, "score"}})

}  // namespace cupola
