#pragma once

// A mark is a u8 value that is 1 where a tensor is NaN. It has that tensor's rank, and size 1 on
// the axes that it repeats along, so that after a layer there is one for a whole row or pixel.

#include "ir/builder.h"

namespace cupola {

/// Builds marks from earlier ones, in as few kernels as it can: windows of windows become one, and
/// a mark that another covers is dropped. A residual network that ends in a mean needs two.
class Marks {
 public:
  explicit Marks(Builder& b) : b_(b) {}

  Value of(Value is_nan);
  /// `clean`, with NaN where it is marked.
  Value apply(Value mark, Value clean);

  /// Whether `outer` is known to be set wherever `inner` is.
  [[nodiscard]] bool covers(Value outer, Value inner) const;
  Value either(Value first, Value second);

  /// For a `concat` of tensors with these marks, where they have any.
  Value joined(const Node& concat, const std::vector<std::optional<Value>>& parts);

  // Each of these takes the mark of a node's first operand, and gives that of its result.

  Value through_view(const Node& view, Value mark);
  /// For a sum of a tensor of `shape` along `axes`.
  Value along(Value mark, const Shape& shape, const Ints& axes);
  /// For a convolution or a pool, and a mark for each pixel. None if the windows are dynamic.
  std::optional<Value> in_windows(const Node& node, Value mark);

 private:
  struct Window {
    int64_t size = 1, stride = 1, padding = 0, dilation = 1;

    bool operator==(const Window&) const = default;
  };

  /// A max pool of `source`, none of whose windows is empty or dilated.
  struct Spread {
    Value source;
    std::vector<Window> windows;
    bool is_whole;  ///< Whether each pixel of the source is in some window.
  };

  /// Where a view of a mark reads.
  struct Reading {
    Value view;
    Expr offset;
    Shape strides;
  };

  /// The same mark without the reshapes that only add or drop last axes of size 1.
  [[nodiscard]] Value bare(Value mark) const;
  /// The first view that was made to read as this one does.
  Value canonical(Value view);
  Value reduced(Value mark, const Ints& axes);
  Value pooled(Value mark, const std::vector<Window>& windows, const Shape& shape);
  Value is_clear(Value mark);

  Builder& b_;
  std::map<Value, Value> by_condition_;
  std::map<std::pair<Value, Ints>, Value> reductions_;
  std::map<Value, Spread> spreads_;
  std::multimap<Value, Reading> readings_;  ///< By the mark that they read.
  std::multimap<Value, Value> covering_;    ///< From a mark to those that were made to cover it.
};

}  // namespace cupola
