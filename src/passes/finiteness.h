#pragma once

#include <set>

#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {

/// Finds the values of a new graph that can be neither NaN nor infinite, as long as nothing
/// overflows. What that takes of constants becomes an assumption.
class Finiteness {
 public:
  Finiteness(Rewriter& b, const PassContext& context) : b_(b), context_(context) {}

  bool is_finite(Value value) { return holds(value, Trusting::nothing); }
  /// Whether it can at worst be NaN, as the result of a norm can.
  bool is_never_infinite(Value value) { return holds(value, Trusting::norms); }
  /// Whether it is finite wherever the values that have been `marked` are.
  bool is_finite_unless_marked(Value value) { return holds(value, Trusting::marked); }
  void marked(Value value) { marked_.insert(value); }

 private:
  enum class Trusting : uint8_t { nothing, norms, marked };

  bool holds(Value value, Trusting trusting);
  bool find(Value value, Trusting trusting);

  Rewriter& b_;
  const PassContext& context_;
  std::vector<bool> constants_;
  std::set<Value> marked_;
  std::map<std::pair<Value, Trusting>, bool> known_;
};

}  // namespace cupola
