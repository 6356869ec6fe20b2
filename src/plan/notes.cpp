#include "plan/notes.h"

#include <algorithm>
#include <utility>

#include "ir/analysis.h"
#include "ir/bags.h"

namespace cupola {
namespace {

bool is_work(const Node& node) {
  return category(node.op) != Category::leaf && category(node.op) != Category::view;
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (!name.empty() && std::ranges::find(names, name) == names.end()) names.push_back(name);
}

/// How many of a value's elements a graph reads: fewer than all, if it only picks from them.
Expr elements_read(const Graph& graph, Value value) {
  const Expr all = graph[value].type.elements();
  if (std::ranges::count(graph.outputs, value) > 0) return all;
  Expr read = 0;
  for (Value user = value + 1; user < graph.size(); ++user) {
    const Node& node = graph[user];
    if (std::ranges::count(node.operands, value) == 0) continue;
    if (node.op == Op::bag) {
      for (const BagTable& table : tables_of(node)) {
        const Expr ids = graph[table.ids].type.elements();
        if (table.rows == value) read = read + ids * graph[value].type.shape[1];
        if (table.ids == value || table.offsets == value || table.weights == value) return all;
      }
      continue;
    }
    if (node.op == Op::routed && node.operands[1] == value) {  // At most a matrix for each row.
      read = read + node.type.elements() * graph[value].type.shape[2];
      continue;
    }
    if (node.operands[0] != value) return all;
    if (node.op == Op::reshape || node.op == Op::permute) {
      read = read + elements_read(graph, user);
    } else if (node.op == Op::slice || node.op == Op::gather) {
      read = read + node.type.elements();
    } else if (node.op != Op::scatter) {
      return all;
    }
  }
  return min(read, all);
}

/// What no tactic can do without. A scatter writes only its updates.
void note_work(Note& note, const Graph& region) {
  note.flops = note.bytes = 0;
  for (const Node& node : region.nodes) {
    const Expr flops = flop_count(region, node);
    if (flops == 0) continue;
    note.flops = note.flops + flops;
    const bool is_tf32 = node.type.dtype == DType::f32 && node.integer("tf32") != 0;
    note.arithmetic = is_tf32 ? "tf32" : format_as(region[node.operands[1]].type.dtype);
  }
  for (Value input : region.inputs) {
    note.bytes = note.bytes + elements_read(region, input) * size_of(region[input].type.dtype);
  }
  for (Value output : region.outputs) {
    const Node& node = region[output];
    const Value written = node.op == Op::scatter ? node.operands.back() : output;
    note.bytes = note.bytes + region[written].type.bytes();
  }
}

/// The names of a graph's ops, views and leaves aside; "copy" if that leaves none.
std::vector<std::string> work_in(const Graph& graph) {
  std::vector<std::string> ops;
  for (const Node& node : graph.nodes) {
    if (is_work(node)) ops.emplace_back(format_as(node.op));
  }
  if (ops.empty()) ops.emplace_back("copy");
  return ops;
}

}  // namespace

Note note_of(const Graph& graph, std::string_view tactic) {
  Note note{.tactic = std::string(tactic), .ops = work_in(graph)};
  note_work(note, graph);
  return note;
}

void note_origins(Note& note, const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (!is_work(node)) continue;
    add_once(note.modules, node.origin.module);
    add_once(note.sources, node.origin.source);
  }
}

void annotate(std::span<Step> steps, const Graph& region, std::string_view tactic,
              double microseconds) {
  // Generic steps already name their ops. The tactic's own do the rest.
  std::vector<std::string> rest = work_in(region);
  for (const Step& step : steps) {
    for (const std::string& op : step.note.ops) {
      const auto last = std::find(rest.rbegin(), rest.rend(), op);
      if (last != rest.rend()) rest.erase(std::prev(last.base()));
    }
  }
  bool is_work_noted = false;
  for (Step& step : steps) {
    if (step.note.tactic.empty()) {
      step.note = {.tactic = std::string(tactic), .ops = rest};
      if (!std::exchange(is_work_noted, true)) note_work(step.note, region);
    }
    if (step.note.modules.empty()) note_origins(step.note, region);
  }
  if (!steps.empty()) steps[0].note.microseconds = microseconds;
}

}  // namespace cupola
