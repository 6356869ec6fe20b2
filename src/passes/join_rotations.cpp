// Two values whose shapes differ along one axis at most are joined by building their concatenation
// op by op. Queries and keys are so joined along their heads, and two sequences along their tokens.

#include <algorithm>

#include "ir/analysis.h"
#include "passes/rotations.h"
#include "passes/siblings.h"

namespace cupola {
namespace {

class Joiner {
 public:
  /// Where the two values may begin to differ in kind.
  enum class From : uint8_t { adjacent_slices, norms };

  /// It joins along the first axis that has `outer` elements before it, and more than one itself.
  Joiner(Rewriter& b, const Graph& graph, const std::vector<bool>& constants, Expr outer, From from)
      : b_(b), graph_(graph), constants_(constants), outer_(outer), from_(from) {}

  /// Of two values of the old graph. What `first` follows from must have been rewritten.
  std::optional<Value> join(Value first, Value second) {
    const auto [entry, is_new] = joined_.try_emplace({first, second});
    if (is_new) entry->second = build(graph_[first], graph_[second]);
    return entry->second;
  }

  [[nodiscard]] std::optional<int> axis_in(std::span<const Expr> shape) const {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (element_count(shape.first(axis)) == outer_ && shape[axis] != 1) return axis;
    }
    return std::nullopt;
  }

 private:
  static bool differ_only_along(int axis, Shape a, const Shape& b) {
    if (a.size() != b.size()) return false;
    a[axis] = b[axis];
    return a == b;
  }

  std::optional<Value> build(const Node& first, const Node& second) {
    const std::optional<int> axis = axis_in(first.type.shape);
    if (!axis || first.op != second.op || first.type.dtype != second.type.dtype ||
        first.operands.size() != second.operands.size() ||
        !differ_only_along(*axis, first.type.shape, second.type.shape)) {
      return std::nullopt;
    }
    Node both = first;
    both.type.shape[*axis] = first.type.shape[*axis] + second.type.shape[*axis];
    if (are_adjacent(first, second, *axis)) return b_.clone(both, {b_.mapped(first.operands[0])});
    if (first.attributes != second.attributes) return std::nullopt;
    if (!keeps_axis(first, *axis) || !keeps_axis(second, *axis)) {
      const auto small =
          first.op == Op::broadcast ? join_small(first, second, *axis) : std::nullopt;
      return small ? std::optional(b_.broadcast(*small, both.type.shape)) : std::nullopt;
    }
    if (from_ == From::norms && category(first.op) == Category::composite) {
      const Values parts{b_.mapped(first.operands[0]), b_.mapped(second.operands[0])};
      return b_.clone(both, {b_.concat(parts, *axis)});
    }
    for (size_t i = 0; i < both.operands.size(); ++i) {
      const std::optional<Value> operand = join(first.operands[i], second.operands[i]);
      if (!operand) return std::nullopt;
      both.operands[i] = *operand;
    }
    b_.origin = first.origin;
    return b_.clone(both, both.operands);
  }

  static bool are_adjacent(const Node& first, const Node& second, int axis) {
    if (first.op != Op::slice || first.operands != second.operands) return false;
    Shape next = first.sizes("starts");
    next[axis] = next[axis] + first.type.shape[axis] * first.sizes("steps")[axis];
    return next == second.sizes("starts") && first.sizes("steps") == second.sizes("steps");
  }

  /// Whether each place along the `axis` of `node` follows only from that place in its operands.
  [[nodiscard]] bool keeps_axis(const Node& node, int axis) const {
    const auto leading = [&](const Shape& sizes) {
      return Shape(sizes.begin(), sizes.begin() + axis + 1);
    };
    switch (node.op) {
      case Op::literal:
      case Op::reshape: return true;
      case Op::concat: return node.integer("axis") > axis;
      case Op::reduce:
      case Op::rms_norm:
      case Op::layer_norm:
        return std::ranges::all_of(node.ints("axes"), [&](int64_t each) { return each > axis; });
      case Op::slice:
        if (leading(node.sizes("steps")) != Shape(axis + 1, 1)) return false;
        [[fallthrough]];
      case Op::broadcast:
        return leading(graph_[node.operands[0]].type.shape) == leading(node.type.shape);
      default: return category(node.op) == Category::scalar;
    }
  }

  /// What two broadcasts repeat, if it is the same all along the `axis`, or else constant.
  std::optional<Value> join_small(const Node& first, const Node& second, int axis) {
    const Value a = first.operands[0], c = second.operands[0];
    if (a == c && graph_[a].type.shape[axis] == 1) return b_.mapped(a);
    if (!constants_[a] || !constants_[c] ||
        !differ_only_along(axis, graph_[a].type.shape, graph_[c].type.shape)) {
      return std::nullopt;
    }
    Values parts;
    for (const Node* spread : {&first, &second}) {
      Shape shape = graph_[spread->operands[0]].type.shape;
      shape[axis] = spread->type.shape[axis];
      parts.push_back(b_.broadcast(copy_constant(b_, graph_, spread->operands[0]), shape));
    }
    return b_.concat(parts, axis);
  }

  Rewriter& b_;
  const Graph& graph_;
  const std::vector<bool>& constants_;
  Expr outer_;
  From from_;
  std::map<std::pair<Value, Value>, std::optional<Value>> joined_;
};

}  // namespace

Graph concatenate_before_norms(const Graph& graph) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph), is_rotated = ahead_of_rotations(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Values& parts = graph[b.current()].operands;
    if (node.op != Op::concat || !is_rotated[b.current()] || parts.size() != 2 ||
        std::ranges::any_of(parts, [&](Value part) { return users[part].size() > 1; })) {
      return std::nullopt;
    }
    const int64_t axis = node.integer("axis");
    Joiner joiner(b, graph, constants, element_count(std::span(node.type.shape).first(axis)),
                  Joiner::From::norms);
    return joiner.axis_in(graph[parts[0]].type.shape) == axis ? joiner.join(parts[0], parts[1])
                                                              : std::nullopt;
  });
}

Graph join_rotations(const Graph& graph, const std::vector<Rotation>& rotations) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  std::map<Value, Rotation> by_end;
  for (const Rotation& each : rotations)
    by_end.emplace(end_of_work(graph, users, each.concat, true), each);

  std::map<Value, Value> slices;  // The new value of each end that has been joined.
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (const auto done = slices.find(b.current()); done != slices.end()) return done->second;
    const auto own = by_end.find(b.current());
    if (own == by_end.end() || std::next(own) == by_end.end()) return std::nullopt;
    const std::span<const Expr> source = graph[own->second.source].type.shape;
    Joiner joiner(b, graph, constants, element_count(source.first(head_axis(graph, own->second))),
                  Joiner::From::adjacent_slices);
    const Value other = std::next(own)->first;
    const std::optional<Value> both = joiner.join(own->first, other);
    if (!both) return std::nullopt;
    const int axis = joiner.axis_in(node.type.shape).value();
    const Expr heads = node.type.shape[axis];
    slices[other] = b.slice(*both, axis, heads, graph[other].type.shape[axis]);
    return b.slice(*both, axis, 0, heads);
  });
}

}  // namespace cupola
