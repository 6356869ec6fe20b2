#pragma once

// What the passes know about attention masks.

#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {

/// The nearest number of a float dtype.
double rounded(double number, DType dtype);

/// Finds the masks that attention can do without, and has the graph assume that they stay so.
class Masks {
 public:
  struct Pattern {
    enum class Kind : uint8_t { other, keeps_all, causal } kind = Kind::other;
    double added = 0;  ///< To each later key, by a causal mask of floats.
  };

  Masks(const Graph& graph, const PassContext& context);

  /// `mask` is a value of the old graph, whose last axes are the queries and the keys. It is added
  /// if it is a float. If a boolean, it keeps a key where it equals `keeps`.
  Pattern pattern(Rewriter& b, Value mask, bool keeps = true);

 private:
  std::optional<Value> at_largest(Rewriter& b, Value value, std::map<Value, Value>& known) const;

  const Graph& graph_;
  const PassContext& context_;
  std::vector<bool> constants_;
  std::map<std::tuple<Value, bool, bool>, Pattern> known_;  ///< Layers share their mask.
};

}  // namespace cupola
