#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// Each table takes up to four addresses and six sizes of a kernel's 4 KiB of arguments.
constexpr size_t kMostTables = 48;

bool are_alike(const Graph& graph, const Node& a, const Node& b) {
  return a.type == b.type && a.text("mode") == b.text("mode") &&
         a.operands.size() == b.operands.size() && a.sizes("skipped").size() == 1 &&
         b.sizes("skipped").size() == 1 &&
         graph[a.operands[1]].type.dtype == graph[b.operands[1]].type.dtype;
}

/// For each bag that has siblings, all of them. Each can be computed where the first one is.
std::map<Value, Values> families_of(const Graph& graph) {
  const std::vector<bool> constants = constants_of(graph);
  // The latest value that each needs and that may not move: views and scalar work may.
  Values anchored(graph.size(), -1);
  std::vector<Values> families;
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    for (Value operand : node.operands)
      anchored[value] = std::max(anchored[value], anchored[operand]);
    // An output would have to be copied out from among its siblings.
    if (node.op == Op::bag && !constants[value] && std::ranges::count(graph.outputs, value) == 0) {
      const auto family = std::ranges::find_if(families, [&](const Values& members) {
        return members.size() < kMostTables && anchored[value] < members[0] &&
               are_alike(graph, graph[members[0]], node);
      });
      (family == families.end() ? families.emplace_back() : *family).push_back(value);
    }
    if (node.op == Op::input || category(node.op) >= Category::reduction) anchored[value] = value;
  }
  std::map<Value, Values> by_member;
  for (const Values& family : families) {
    if (family.size() == 1) continue;
    for (Value member : family) by_member[member] = family;
  }
  return by_member;
}

/// Columns of a bag's result.
struct Columns {
  Value bag;
  Expr start, count;
};

/// The columns that are a part of a concatenation along `axis`, if the axes before it run through
/// the bags.
std::optional<Columns> columns_in(const Builder& b, Value part, int64_t axis) {
  const Node& slice = b[look_through_reshapes(b.graph(), part)];
  if (slice.op != Op::slice || b[slice.operands[0]].op != Op::bag) return std::nullopt;
  const Expr bags = b.shape(slice.operands[0])[0];
  if (slice.type.shape[0] != bags || slice.sizes("steps") != Shape{1, 1} ||
      around_axis(b.shape(part), axis)[0] != bags) {
    return std::nullopt;
  }
  return Columns{slice.operands[0], slice.sizes("starts")[1], slice.type.shape[1]};
}

/// The concatenation, with one part for those that already lie side by side.
Value with_parts_joined(Builder& b, const Node& concat) {
  const int64_t axis = concat.integer("axis");
  Values parts;
  std::optional<Columns> last;
  for (Value part : concat.operands) {
    std::optional<Columns> own = columns_in(b, part, axis);
    if (own && last && own->bag == last->bag && own->start == last->start + last->count) {
      own = {own->bag, last->start, last->count + own->count};
      Shape shape = b.shape(part);
      shape[axis] = shape[axis] + b.shape(parts.back())[axis];
      parts.back() = b.reshape(b.slice(own->bag, 1, own->start, own->count), shape);
    } else {
      parts.push_back(part);
    }
    last = own;
  }
  return b.clone(concat, parts);
}

}  // namespace

Graph merge_bags(const Graph& graph, const PassContext& /*context*/) {
  const std::map<Value, Values> families = families_of(graph);
  if (families.empty()) return graph;

  std::map<Value, Value> moved;
  const auto move_up = [&](auto& self, Rewriter& b, Value value) -> Value {
    if (value < b.current()) return b.mapped(value);
    if (moved.contains(value)) return moved[value];
    Values operands;
    for (Value operand : graph[value].operands) operands.push_back(self(self, b, operand));
    return moved[value] = b.clone(graph[value], operands);
  };
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (moved.contains(b.current())) return moved[b.current()];
    if (node.op == Op::concat) return with_parts_joined(b, node);
    if (!families.contains(b.current())) return std::nullopt;

    const Values& family = families.at(b.current());
    const Expr bags = node.type.shape[0], width = node.type.shape[1];
    Values operands;
    Shape skipped;
    for (Value member : family) {
      for (Value operand : graph[member].operands) operands.push_back(move_up(move_up, b, operand));
      skipped.push_back(graph[member].sizes("skipped")[0]);
    }
    const Value all = b.add(Op::bag, operands, {{"mode", node.text("mode")}, {"skipped", skipped}},
                            {node.type.dtype, {bags, width * std::ssize(family)}});
    for (int i = 0; i < std::ssize(family); ++i)
      moved[family[i]] = b.slice(all, 1, width * i, width);
    return moved[b.current()];
  });
}

}  // namespace cupola
