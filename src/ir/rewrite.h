#pragma once

#include <functional>

#include "ir/builder.h"

namespace cupola {

/// Builds a new graph, node by node, from an old one.
class Rewriter : public Builder {
 public:
  /// Gives the new value for a node, or none to keep it. The node's operands are new values.
  using Rule = std::function<std::optional<Value>(Rewriter& rewriter, const Node& node)>;

  /// The old graph's value that the rule is looking at.
  [[nodiscard]] Value current() const { return static_cast<Value>(mapped_.size()); }
  /// What an old value before current() has become.
  [[nodiscard]] Value mapped(Value old) const { return mapped_[old]; }
  /// Records that the rewrite is right only while `condition`, a constant, is true.
  void assume(Value condition) { result_->assumptions.push_back(condition); }

 private:
  friend Graph rewrite(const Graph& graph, const Rule& rule);
  explicit Rewriter(Graph& result) : Builder(result), result_(&result) {}

  Graph* result_;
  Values mapped_;
};

/// Applies `rule` to each node in order, then drops what no result needs. Inputs always stay.
Graph rewrite(const Graph& graph, const Rewriter::Rule& rule);

Graph without_dead_code(const Graph& graph);

}  // namespace cupola
