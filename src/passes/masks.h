#pragma once

// What the passes know about attention masks.

#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {

/// Adding this to a score, or less, is taken to remove its key. Float16 can hold it.
constexpr double kRemovesKey = -5e4;

/// Finds the masks that attention can do without, and has the graph assume that they stay so.
class Masks {
 public:
  enum class Pattern : uint8_t { other, keeps_all, causal };

  Masks(const Graph& graph, const PassContext& context);

  /// `mask` is a value of the old graph, whose last axes are the queries and the keys. It is added
  /// if it is a float. If a boolean, it keeps a key where it equals `keeps`.
  Pattern pattern(Rewriter& b, Value mask, bool keeps = true);

 private:
  std::optional<Value> at_largest(Rewriter& b, Value value, std::map<Value, Value>& known) const;
  bool is_all_true(Rewriter& b, Value value) const;

  const Graph& graph_;
  const PassContext& context_;
  std::vector<bool> constants_;
  std::map<std::tuple<Value, bool, bool>, Pattern> known_;  ///< Layers share their mask.
};

}  // namespace cupola
