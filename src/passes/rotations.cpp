#include "passes/rotations.h"

#include <algorithm>
#include <set>

#include "passes/halves.h"

namespace cupola {
namespace {

/// What `value` is scalar work on.
std::set<Value> leaves_under(const Graph& graph, Value value) {
  std::set<Value, std::greater<>> under{value};
  std::set<Value> leaves;
  for (Value each : under) {  // Operands come earlier, so the loop reaches them too.
    const Node& node = graph[each];
    if (category(node.op) == Category::scalar) {
      under.insert(node.operands.begin(), node.operands.end());
    } else {
      leaves.insert(each);
    }
  }
  return leaves;
}

std::optional<Value> source_of_halves(const Graph& graph, const Node& concat) {
  if (concat.op != Op::concat || concat.operands.size() != 2 || concat.type.rank() < 3 ||
      !is_float(concat.type.dtype) || concat.integer("axis") != concat.type.rank() - 1 ||
      !concat.type.shape.back().is_constant() ||
      graph[concat.operands[0]].type != graph[concat.operands[1]].type) {
    return std::nullopt;
  }
  // The first half of the result has some of the source's second, and the other way round.
  const std::set<Value> later = leaves_under(graph, concat.operands[1]);
  for (Value high : leaves_under(graph, concat.operands[0])) {
    const auto is_low = [&](Value low) {
      return is_half_of_row(graph, low, 0) && graph[low].operands == graph[high].operands;
    };
    if (is_half_of_row(graph, high, 1) && std::ranges::any_of(later, is_low))
      return graph[high].operands[0];
  }
  return std::nullopt;
}

}  // namespace

std::vector<Rotation> find_rotations(const Graph& graph) {
  std::vector<Rotation> rotations;
  for (Value value = 0; value < graph.size(); ++value) {
    if (const auto source = source_of_halves(graph, graph[value]))
      rotations.push_back({*source, value});
  }
  return rotations;
}

std::vector<bool> ahead_of_rotations(const Graph& graph) {
  std::vector<bool> is_ahead(graph.size());
  for (const Rotation& rotation : find_rotations(graph)) {
    for (std::optional<Value> value = rotation.source; value; value = heads_under(graph, *value))
      is_ahead[*value] = true;
  }
  return is_ahead;
}

std::optional<Value> heads_under(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op == Op::slice || node.op == Op::reshape || node.op == Op::rms_norm ||
      node.op == Op::layer_norm)
    return node.operands[0];
  Values full = node.operands;
  std::erase_if(full, [&](Value operand) {
    const Op op = graph[look_through_reshapes(graph, operand)].op;
    return op == Op::broadcast || op == Op::literal;
  });
  return category(node.op) == Category::scalar && full.size() == 1 ? std::optional(full[0])
                                                                   : std::nullopt;
}

int head_axis(const Graph& graph, const Rotation& rotation) {
  const Type& type = graph[rotation.source].type;
  return type.rank() - (type.shape.back() == 2 ? 3 : 2);
}

Value end_of_work(const Graph& graph, const std::vector<Values>& users, Value value,
                  bool takes_concat) {
  Value end = value;
  while (users[value].size() == 1 && users[value][0] != kResult) {
    value = users[value][0];
    const Node& node = graph[value];
    if (node.op == Op::reshape) continue;
    const bool joins_rest =
        takes_concat && node.op == Op::concat && node.integer("axis") == node.type.rank() - 1;
    if (category(node.op) != Category::scalar && !joins_rest) break;
    end = value;
  }
  return end;
}

}  // namespace cupola
