// Going backward, each value learns whether all its users read one stretch along one axis. Going
// forward, those that a matmul goes into are computed for that stretch alone.

#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

struct Stretch {
  int axis;
  Expr start, length;

  bool operator==(const Stretch&) const = default;
};

/// What a slice keeps, if that is at most half of one axis, and all of the others.
std::optional<Stretch> kept_by(const Graph& graph, const Node& slice) {
  const Shape &from = graph[slice.operands[0]].type.shape, &to = slice.type.shape;
  const auto axis = static_cast<int>(std::ranges::mismatch(from, to).in1 - from.begin());
  if (axis == std::ssize(from) || slice.sizes("steps") != Shape(from.size(), 1) ||
      !std::equal(from.begin() + axis + 1, from.end(), to.begin() + axis + 1) ||
      2 * to[axis].range().max > from[axis].range().max) {
    return std::nullopt;
  }
  return Stretch{axis, slice.sizes("starts")[axis], to[axis]};
}

/// The stretch of its first operand that gives a stretch of a node, if one does.
std::optional<Stretch> source_stretch(const Graph& graph, const Node& node, Stretch stretch) {
  if (category(node.op) == Category::scalar) return stretch;
  if (node.op == Op::reduce || category(node.op) == Category::composite) {
    return std::ranges::count(node.ints("axes"), stretch.axis) == 0 ? std::optional(stretch)
                                                                    : std::nullopt;
  }
  if (node.operands.empty()) return std::nullopt;
  const Shape& from = graph[node.operands[0]].type.shape;
  switch (node.op) {
    case Op::matmul:
      if (stretch.axis + 1 < node.type.rank() && graph[node.operands[1]].type.rank() == 2)
        return stretch;
      break;
    case Op::broadcast:
      if (from[stretch.axis] == node.type.shape[stretch.axis]) return stretch;
      break;
    case Op::permute:
      stretch.axis = static_cast<int>(node.ints("order")[stretch.axis]);
      return stretch;
    case Op::reshape: {
      const Shape around = around_axis(node.type.shape, stretch.axis);
      for (stretch.axis = 0; stretch.axis < std::ssize(from); ++stretch.axis) {
        if (around_axis(from, stretch.axis) == around) return stretch;
      }
      break;
    }
    default: break;
  }
  return std::nullopt;
}

/// How many of a node's operands have its rows.
size_t rowwise_operands(const Node& node) {
  return node.op == Op::matmul ? 1 : node.operands.size();
}

/// For each value, the stretch that is all that its users read, and that it can be computed for.
std::vector<std::optional<Stretch>> stretches_needed(const Graph& graph) {
  std::vector<std::optional<Stretch>> needed(graph.size());
  std::vector<bool> is_read(graph.size());
  const auto read = [&](Value value, const std::optional<Stretch>& stretch) {
    needed[value] = !is_read[value] || needed[value] == stretch ? stretch : std::nullopt;
    is_read[value] = true;
  };
  for (const Values* roots : {&graph.outputs, &graph.assumptions}) {
    for (Value root : *roots) read(root, std::nullopt);
  }
  for (Value value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    std::optional<Stretch> source =
        needed[value] ? source_stretch(graph, node, *needed[value]) : std::nullopt;
    if (!source) needed[value].reset();
    if (node.op == Op::slice) source = kept_by(graph, node);
    for (size_t i = 0; i < node.operands.size(); ++i)
      read(node.operands[i], i < rowwise_operands(node) ? source : std::nullopt);
  }
  return needed;
}

/// A broadcast stays on top, where the passes and the tactics look for it.
Value cut(Builder& b, Value value, const Stretch& stretch) {
  const Node& node = b[value];
  if (node.op != Op::broadcast) {
    return simplest_view(b, b[b.slice(value, stretch.axis, stretch.start, stretch.length)]);
  }
  Shape shape = node.type.shape;
  const bool repeats = b.shape(node.operands[0])[stretch.axis] != shape[stretch.axis];
  shape[stretch.axis] = stretch.length;
  return b.broadcast(repeats ? node.operands[0] : cut(b, node.operands[0], stretch), shape);
}

}  // namespace

Graph hoist_slices(const Graph& graph, const PassContext& /*context*/) {
  const std::vector<std::optional<Stretch>> needed = stretches_needed(graph);
  const std::vector<bool> constants = constants_of(graph);
  std::map<Value, Value> shortened;  // By the old value.
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Value current = b.current();
    const Values& old = graph[current].operands;
    const auto is_shortened = [&](Value value) { return shortened.contains(value); };
    if (node.op == Op::slice && is_shortened(old[0])) return shortened.at(old[0]);
    if (!needed[current] || constants[current] ||
        (node.op != Op::matmul && std::ranges::none_of(old, is_shortened))) {
      return std::nullopt;
    }
    const Stretch source = source_stretch(graph, graph[current], *needed[current]).value();
    Node shorter = node;
    shorter.type.shape[needed[current]->axis] = source.length;
    for (size_t i = 0; i < rowwise_operands(node); ++i) {
      shorter.operands[i] =
          is_shortened(old[i]) ? shortened.at(old[i]) : cut(b, node.operands[i], source);
    }
    shortened[current] = b.clone(shorter, shorter.operands);
    return std::nullopt;
  });
}

}  // namespace cupola
