#pragma once

#include "ir/graph.h"

namespace cupola {

/// Lets a value take over the memory of one that is then dead, by running the old value's readers
/// first. That is how a scatter avoids a copy, and how an input is overwritten.
class InPlace {
 public:
  /// `groups` are in an order that they can run in, and `outputs` are among their members.
  InPlace(Graph& graph, std::vector<Values> groups, const Values& outputs);

  /// Leaves `value`, one of the outputs, in the memory of `input`. Only if it cannot be computed
  /// there does this add a copy to the graph. Returns the value that is stored there last.
  Value overwrite(Value input, Value value);

  /// The groups, in an order that is right for all of the above.
  [[nodiscard]] std::vector<Values> groups() const;
  /// For each value that shares memory: the input that owns it, or else the last value in it.
  [[nodiscard]] std::map<Value, Value> homes() const;

 private:
  void add_group(Values members);
  bool take_over(Value old, Value value);
  [[nodiscard]] bool can_write_over(Value old, Value value) const;
  [[nodiscard]] bool comes_after(std::vector<int> groups, int other) const;

  Graph& graph_;
  std::vector<Values> groups_;
  std::vector<std::vector<int>> before_;  ///< By group: those that must run before it.
  std::map<Value, int> group_of_;
  std::map<Value, std::vector<int>> readers_;  ///< The groups that read a value: one entry a use.
  std::map<Value, Value> previous_;            ///< Whose memory a value took over.
};

}  // namespace cupola
