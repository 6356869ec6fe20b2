#pragma once

// The scalar work after a product, printed as the functor that kernels/mma/epilogue.cuh describes.

#include "cuda/jit/parts.h"

namespace cupola::cuda {

/// The values that follow from a product's sums. Their last axis has `groups` runs of `columns`,
/// and the axes before it are `batches` times `rows`.
struct Results {
  Values values;
  Expr batches, groups, rows, columns;
  Values earlier = {};  ///< What the product reads, if this kernel computes it too.
  /// The anchor, if the values read it through views, and so are not in its shape.
  std::optional<Value> sums = {};
  /// A normalised row's mean and scale, which it is given.
  std::array<std::optional<Value>, 2> moments = {};
  int64_t widest_run = 8;  ///< A power of two.
  /// Which row of the values a row of a batch is, if the batches do not lie one after another.
  std::function<Expr(Expr batch, Expr row)> row_of = {};
  /// More sums in the shape of `sums`, such as a gate's. A run of them follows each run of those.
  std::optional<Value> partner = {};
  bool shows_first = false;  ///< Whether it leaves the first value in `kept`, and stores it too.
};

/// The columns of a panel that a staged epilogue writes. Its rows have 64 or 128 bytes, and a lane
/// holds 8 or 16 of its columns.
constexpr int kNarrowPanel = 32, kWidePanel = 64;
inline int panel_columns(DType result, bool is_narrow) {
  return size_of(result) == 1 || (size_of(result) == 2 && !is_narrow) ? kWidePanel : kNarrowPanel;
}

/// A program on a product's sums, with its instructions sorted by when they can run.
class Epilogue {
 public:
  /// It stores all the results, in runs of up to `widest`.
  static Epilogue storing(const Emitter& emitter, const Results& results, int64_t widest);
  /// It keeps the one result, for pairs of columns. All else that this reads must be the same for
  /// every row.
  static Epilogue activation(const Emitter& emitter, const Results& results);
  /// It keeps the first of the `outputs` of `anchor` for TMA to store, and is given one tensor that
  /// lies as that does. One prefetch serves several rows. None if TMA cannot store that output.
  static std::optional<Epilogue> staged(const Emitter& emitter, const Values& outputs, Value anchor,
                                        int panel_columns, std::optional<Value> partner = {});
  /// It keeps the result of a graph on one element, whose `inputs` the kernel spells so.
  static Epilogue of_element(const Graph& graph, const std::vector<std::string>& inputs);

  /// The tensor that a staged epilogue is given, if any.
  [[nodiscard]] std::optional<Value> residual() const { return residual_; }
  /// Roughly how many instructions a result takes, and how many bytes stay packed for it.
  [[nodiscard]] int instructions() const;
  [[nodiscard]] int packed_bytes() const;

  /// Defines the struct `name`, with any further `constants`, and returns it as an argument.
  std::string print(Instantiation& text, std::string_view name,
                    const std::vector<Constant>& constants = {}) const;

 private:
  enum Phase : uint8_t { before_wait, before_sums, after_sums };

  explicit Epilogue(Part part);
  /// The instructions that the results need, less those that are supplied.
  [[nodiscard]] std::vector<int> code() const;
  /// The instruction that it keeps. A panel rounds a staged result as it packs it.
  [[nodiscard]] int kept() const;
  /// kIsLight of kernels/mma/epilogue.cuh.
  [[nodiscard]] bool is_light(const Printer& printer) const;
  void keep_packed(int load, Phase phase);
  /// Has finish() take a load from an array of the elements as they lie in memory.
  void supply_run(int load, std::string_view run);
  void absorb_bias();
  void print_finish(Printer& printer, Writer& out) const;

  Part part_;
  Values stored_;             ///< The results that it has pointers to.
  bool keeps_first_ = false;  ///< Which it then does not store.
  bool shows_first_ = false;
  std::vector<Phase> phases_;
  std::map<int, std::string> supplied_;  ///< What finish() has at hand, and how to spell it.
  /// Loads that stay as they are until finish(), since widening them would wait for them.
  std::vector<int> packed_;
  std::optional<int> bias_;
  std::optional<Value> residual_;
};

/// Prints a storing epilogue for a depth that is shared out in `parts`, and an activation.
std::string print_epilogue(Instantiation& text, std::string_view name, const Results& results,
                           int parts);
std::string print_activation(Instantiation& text, std::string_view name, const Results& results);

/// Whether a value is known at load time, and differs along its last axis at most.
bool is_channel_constant(const Emitter& emitter, Value value);

/// Roughly how many instructions an element of a graph of scalar ops takes.
int instructions_in(const Graph& graph);

/// Roughly how many instructions make `value` of `anchor`, if print_activation() can print them.
std::optional<int> activation_ops(const Emitter& emitter, Value value, Value anchor);

/// Whether `outputs` are an epilogue of `anchor`, and need nothing that the layers before it make.
bool ends_in(const Emitter& emitter, const Values& outputs, Value anchor);

}  // namespace cupola::cuda
