#include "fuse/in_place.h"

#include <algorithm>
#include <set>

#include "fuse/group.h"
#include "ir/analysis.h"
#include "ir/builder.h"

namespace cupola {
namespace {

bool is_update(const Node& node) { return node.op == Op::scatter || node.op == Op::written; }

}  // namespace

InPlace::InPlace(Graph& graph, std::vector<Values> groups, const Values& outputs) : graph_(graph) {
  for (Values& members : groups) add_group(std::move(members));
  std::set<Value> kept(outputs.begin(), outputs.end());
  for (Value value = graph.size() - 1; value >= 0; --value) {
    if (!is_update(graph[value])) continue;
    const Value base = base_of(graph, graph[value]);
    if (group_of_.contains(base) && !kept.contains(base) && take_over(base, value)) {
      kept.insert(base);
    }
  }
}

void InPlace::add_group(Values members) {
  const auto group = static_cast<int>(groups_.size());
  std::vector<int>& before = before_.emplace_back();
  for (Value member : members) {
    group_of_[member] = group;
    for (Value operand : graph_[member].operands) {
      const Value source = source_of(graph_, operand);
      readers_[source].push_back(group);
      if (const auto writer = group_of_.find(source); writer != group_of_.end()) {
        if (writer->second != group) before.push_back(writer->second);
      }
    }
  }
  groups_.push_back(std::move(members));
}

Value InPlace::overwrite(Value input, Value value) {
  Value first = value;
  while (previous_.contains(first)) first = previous_[first];
  if (take_over(input, first)) return value;

  // Nothing waits for this copy, so it can always go after the input's readers.
  Builder builder(graph_);
  builder.origin = graph_[value].origin;
  const Value copy = builder.add(Op::copy, {value});
  add_group({copy});
  take_over(input, copy);
  return copy;
}

bool InPlace::take_over(Value old, Value value) {
  const int writer = group_of_.at(value);
  std::vector<int> others = readers_[old];
  const bool is_read_by_writer = std::erase(others, writer) > 0;
  if ((is_read_by_writer && !can_write_over(old, value)) || comes_after(others, writer)) {
    return false;
  }
  before_[writer].insert(before_[writer].end(), others.begin(), others.end());
  previous_[value] = old;
  return true;
}

/// Whether the group that reads `old` and writes `value` can do both in one memory.
bool InPlace::can_write_over(Value old, Value value) const {
  const int writer = group_of_.at(value);
  if (is_update(graph_[value])) {
    return base_of(graph_, graph_[value]) == old &&
           std::ranges::count(readers_.at(old), writer) == 1;
  }
  // Otherwise it must be pointwise, and read each element only to make the same one.
  const auto [part, leaves] = extract(graph_, groups_[writer], [&](Value v) {
    return !is_repeated(graph_, graph_[v]) && (!group_of_.contains(v) || group_of_.at(v) != writer);
  });
  std::vector<bool> reads_old;
  for (const Node& node : part.nodes) {
    const bool passes_on =
        std::ranges::any_of(node.operands, [&](Value v) { return reads_old[v]; });
    if (is_head(node) ||
        (passes_on && category(node.op) != Category::scalar && node.op != Op::reshape)) {
      return false;
    }
    reads_old.push_back(passes_on ||
                        (node.op == Op::input && leaves[node.integer("index")] == old));
  }
  return true;
}

/// Whether any of `groups` has to wait for `other`.
bool InPlace::comes_after(std::vector<int> groups, int other) const {
  std::vector<bool> seen(groups_.size());
  while (!groups.empty() && !seen[other]) {
    const int group = groups.back();
    groups.pop_back();
    if (seen[group]) continue;
    seen[group] = true;
    groups.insert(groups.end(), before_[group].begin(), before_[group].end());
  }
  return seen[other];
}

std::vector<Values> InPlace::groups() const {
  // Of the groups that are ready, the one that came first goes next. But the counters that each
  // layer of a language model may have go last, where they split no run and can share a kernel.
  std::vector<size_t> waits_for;
  std::vector<std::vector<int>> after(groups_.size());
  std::set<std::pair<bool, int>> ready;
  const auto make_ready = [&](int group) {
    const Value last = groups_[group].back();
    ready.emplace(after[group].empty() && counter_under(graph_, last).has_value(), group);
  };
  for (int group = 0; group < std::ssize(groups_); ++group) {
    waits_for.push_back(before_[group].size());
    for (int earlier : before_[group]) after[earlier].push_back(group);
  }
  for (int group = 0; group < std::ssize(groups_); ++group) {
    if (before_[group].empty()) make_ready(group);
  }
  std::vector<Values> ordered;
  while (!ready.empty()) {
    const int group = ready.extract(ready.begin()).value().second;
    ordered.push_back(groups_[group]);
    for (int later : after[group]) {
      if (--waits_for[later] == 0) make_ready(later);
    }
  }
  return ordered;
}

std::map<Value, Value> InPlace::homes() const {
  std::map<Value, Value> homes;
  // A value comes after the one whose memory it takes, so the last of each chain is met first.
  for (auto last = previous_.rbegin(); last != previous_.rend(); ++last) {
    if (homes.contains(last->first)) continue;
    Values chain{last->first};
    while (previous_.contains(chain.back())) chain.push_back(previous_.at(chain.back()));
    const Value home = graph_[chain.back()].op == Op::input ? chain.back() : chain.front();
    for (Value value : chain) homes[value] = home;
  }
  return homes;
}

}  // namespace cupola
