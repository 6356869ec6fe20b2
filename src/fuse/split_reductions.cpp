#include "fuse/split_reductions.h"

#include <algorithm>
#include <cmath>

#include "ir/rewrite.h"

namespace cupola {
namespace {

struct Limits {
  int64_t longest_row;  ///< That a block sweeps in about the time of one more launch.
  int64_t enough_rows;  ///< To fill a GPU.
};

/// A whole block shares a contiguous row. Otherwise it takes many rows side by side.
constexpr Limits kContiguous{65536, 128}, kStrided{1024, 16384};
constexpr int64_t kFewestParts = 4;

bool is_worth_splitting(const Node& node, const Shape& swept, int64_t columns) {
  const auto innermost = std::find_if(swept.rbegin(), swept.rend(), [](Expr s) { return s != 1; });
  if (innermost == swept.rend()) return false;
  const bool contiguous = node.type.shape.rbegin()[innermost - swept.rbegin()] == 1;
  const Limits limits = contiguous ? kContiguous : kStrided;
  return columns > limits.longest_row && node.type.elements().range().min < limits.enough_rows;
}

int64_t largest_divisor(int64_t size, int64_t most) {
  int64_t divisor = std::clamp<int64_t>(most, 1, size);
  while (size % divisor != 0) --divisor;
  return divisor;
}

std::optional<Value> split(Rewriter& b, const Node& node) {
  if (node.op != Op::reduce) return std::nullopt;
  const Value x = node.operands[0];
  const Shape swept = b.shape(x);
  const Ints axes = node.ints("axes");
  int64_t columns = 1;
  for (int64_t axis : axes) {
    if (!swept[axis].is_constant()) return std::nullopt;
    columns *= swept[axis].value();
  }
  if (!is_worth_splitting(node, swept, columns)) return std::nullopt;

  // Each reduced axis becomes two, of which the outer counts parts: about as many as each is long.
  const auto wanted = static_cast<int64_t>(std::sqrt(columns));
  int64_t parts = 1;
  Shape shape;
  Ints outer, inner;
  for (int64_t axis = 0; axis < std::ssize(swept); ++axis) {
    if (std::ranges::find(axes, axis) == axes.end()) {
      shape.push_back(swept[axis]);
      continue;
    }
    const int64_t size = swept[axis].value(), count = largest_divisor(size, wanted / parts);
    parts *= count;
    outer.push_back(std::ssize(shape));
    inner.push_back(std::ssize(shape) + 1);
    shape.insert(shape.end(), {count, size / count});
  }
  if (parts < kFewestParts) return std::nullopt;

  const Op combine = parse_op(node.text("combine"));
  const Value wide = b.cast(b.reshape(x, shape), compute_type(node.type.dtype));
  const Value whole = b.reduce(combine, b.reduce(combine, wide, inner), outer);
  return b.reshape(b.cast(whole, node.type.dtype), node.type.shape);
}

}  // namespace

Graph split_reductions(const Graph& graph) { return rewrite(graph, split); }

}  // namespace cupola
