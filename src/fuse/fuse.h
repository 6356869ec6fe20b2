#pragma once

#include <span>

#include "fuse/region.h"

namespace cupola {

/// A region, and the values of the whole graph that its inputs and outputs are.
struct Site {
  Region region;
  Values inputs, outputs;
};

/// A graph cut into regions.
class Partition {
 public:
  explicit Partition(const Graph& graph);

  /// The graph that sites refer to. Each output is a reshape of a value of its own that some
  /// region writes, unless it is empty.
  [[nodiscard]] const Graph& graph() const { return graph_; }
  /// How many regions there are. They are numbered in the order that they run.
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  /// The `count` regions from `first` on, as one.
  [[nodiscard]] Site site(int first, int count = 1) const;
  /// Which output of the graph `value` is stored in, if any.
  [[nodiscard]] std::optional<int> output_of(Value value) const;

 private:
  [[nodiscard]] Storage storage(Value value) const;

  Graph graph_;
  std::vector<Values> members_;
  std::vector<int> region_of_;    ///< By value; -1 for leaves and for what every reader repeats.
  std::vector<int> last_reader_;  ///< By value: the last region that reads it.
  std::map<Value, int> outputs_;
};

}  // namespace cupola
