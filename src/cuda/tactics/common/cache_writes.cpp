#include "cuda/tactics/common/cache_writes.h"

#include <algorithm>

#include "ir/analysis.h"

namespace cupola::cuda {
namespace {

/// Whether `index` is the coordinate along `axis`, seen through any views.
bool counts_along(const Graph& graph, Value index, int axis) {
  Shape coordinates;
  for (Expr size : graph[index].type.shape) {
    coordinates.push_back(Expr::index(fmt::format("axis{}", coordinates.size()), size));
  }
  const Expr wanted = coordinates[axis];
  for (; category(graph[index].op) == Category::view; index = graph[index].operands[0]) {
    if (graph[index].op == Op::pad) return false;
    coordinates = view_source(graph, graph[index], coordinates);
  }
  return graph[index].op == Op::iota && coordinates[graph[index].integer("axis")] == wanted;
}

}  // namespace

bool is_cache_write(const Graph& region, Value value) {
  const Node& node = region[value];
  const auto reads_it = [&](const Node& user) {
    return std::ranges::count(user.operands, value) > 0;
  };
  if (node.op != Op::scatter || node.text("combine") != "copy" ||
      region[look_through_reshapes(region, node.operands[0])].op != Op::input ||
      std::ranges::any_of(region.nodes, reads_it)) {
    return false;
  }
  const auto indices = std::span(node.operands).subspan(1, node.type.rank());
  const Type& updates = region[node.operands.back()].type;
  for (int axis = 0; axis < updates.rank(); ++axis) {
    const auto counts = [&](Value index) { return counts_along(region, index, axis); };
    if (updates.shape[axis] != 1 && std::ranges::none_of(indices, counts)) return false;
  }
  return true;
}

}  // namespace cupola::cuda
