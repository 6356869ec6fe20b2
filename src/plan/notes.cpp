#include "plan/notes.h"

#include <algorithm>

namespace cupola {
namespace {

bool is_work(const Node& node) {
  return category(node.op) != Category::leaf && category(node.op) != Category::view;
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (!name.empty() && std::ranges::find(names, name) == names.end()) names.push_back(name);
}

}  // namespace

std::vector<std::string> work_in(const Graph& graph) {
  std::vector<std::string> ops;
  for (const Node& node : graph.nodes) {
    if (is_work(node)) ops.emplace_back(format_as(node.op));
  }
  if (ops.empty()) ops.emplace_back("copy");
  return ops;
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
  for (Step& step : steps) {
    if (step.note.tactic.empty()) step.note = {.tactic = std::string(tactic), .ops = rest};
    for (const Node& node : region.nodes) {
      if (!is_work(node)) continue;
      add_once(step.note.modules, node.origin.module);
      add_once(step.note.sources, node.origin.source);
    }
  }
  if (!steps.empty()) steps[0].note.microseconds = microseconds;
}

}  // namespace cupola
