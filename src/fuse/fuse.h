#pragma once

#include <span>

#include "fuse/region.h"

namespace cupola {

/// A region, and the values of the whole graph that its inputs and outputs are. An input may be a
/// contiguous slice, so that the steps of an unrolled loop are equal regions.
struct Site {
  static constexpr int64_t kSliceAlignment = 16;  ///< In bytes.

  Region region;
  Values inputs, outputs;
};

/// A graph cut into regions.
class Partition {
 public:
  /// `live` names the weights that lie in the model's own memory.
  explicit Partition(const Graph& graph, std::set<std::string> live = {});

  /// The graph that sites refer to.
  [[nodiscard]] const Graph& graph() const { return graph_; }
  /// How many regions there are. They are numbered in the order that they run.
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  /// The `count` regions from `first` on, as one.
  [[nodiscard]] Site site(int first, int count = 1) const;
  /// Whether a site writes memory that it reads. That is safe for one region, and not for a run.
  /// A scatter or a counter does not count if it is that memory's only reader.
  [[nodiscard]] bool is_in_place(const Site& site) const;
  /// The value that stands for the memory that `value` is in: most often itself.
  [[nodiscard]] Value home(Value value) const;
  /// How many bytes into its home `value` starts, if it lies there in one aligned piece.
  [[nodiscard]] std::optional<Expr> offset(Value value) const;
  /// By output: the input whose memory it is.
  [[nodiscard]] const std::map<int, int>& overwrites() const { return overwrites_; }
  /// Which output of the graph `value` is stored in, if any.
  [[nodiscard]] std::optional<int> output_of(Value value) const;

 private:
  /// Picks the value that is written as an output, unless there is nothing to write.
  void store(int output);
  [[nodiscard]] Storage storage(Value value) const;

  Graph graph_;
  std::set<std::string> live_;
  std::vector<Values> members_;
  std::vector<int> region_of_;    ///< By value; -1 for leaves and for what every reader repeats.
  std::vector<int> last_reader_;  ///< By value: the last region that reads it.
  std::map<Value, int> outputs_;
  std::map<Value, Value> homes_;
  std::map<int, int> overwrites_;
};

}  // namespace cupola
