#include "fuse/fuse.h"

#include <algorithm>

#include "fuse/decompose.h"
#include "fuse/group.h"
#include "fuse/in_place.h"
#include "ir/analysis.h"
#include "ir/builder.h"

namespace cupola {
namespace {

/// Whether `output` is a scatter into `input` or counts it up, and nothing else in the region reads
/// either.
bool only_updates(const Graph& region, Value output, Value input) {
  const bool scatters =
      region[output].op == Op::scatter && base_of(region, region[output]) == input;
  if (!scatters && counter_under(region, output) != input) return false;
  const std::vector<Values> users = users_of(region);
  for (Value value = output; users[value].size() == 1; value = region[value].operands[0]) {
    if (value == input) return true;
  }
  return false;
}

}  // namespace

Partition::Partition(const Graph& graph, std::set<std::string> live)
    : graph_(decompose(graph)), live_(std::move(live)) {
  for (int i = 0; i < std::ssize(graph.outputs); ++i) {
    const Node& output = graph[graph.outputs[i]];
    if (output.op != Op::overwrite) continue;
    overwrites_[i] = static_cast<int>(graph[output.operands[0]].integer("index"));
  }
  // Overwrites choose first, as what they store may be large.
  for (const auto& [output, input] : overwrites_) store(output);
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    if (!overwrites_.contains(i)) store(i);
  }

  Values stored;
  for (const auto& [value, output] : outputs_) stored.push_back(value);
  InPlace in_place(graph_, group(graph_, stored), stored);
  for (Value value : stored) {
    const auto overwrite = overwrites_.find(outputs_[value]);
    if (overwrite == overwrites_.end()) continue;
    outputs_.erase(value);
    outputs_[in_place.overwrite(graph_.inputs[overwrite->second], value)] = overwrite->first;
  }
  members_ = in_place.groups();
  homes_ = in_place.homes();

  region_of_.assign(graph_.size(), -1);
  last_reader_.assign(graph_.size(), -1);
  for (int region = 0; region < size(); ++region) {
    for (Value member : members_[region]) {
      region_of_[member] = region;
      for (Value operand : graph_[member].operands)
        last_reader_[source_of(graph_, operand)] = region;
    }
  }
}

void Partition::store(int output) {
  Value source = look_through_reshapes(graph_, graph_.outputs[output]);
  const Node& node = graph_[source];
  const bool is_there =
      overwrites_.contains(output) && source == graph_.inputs[overwrites_[output]];
  if (is_there || node.type.elements() == 0) return;
  // An output that is an input, a weight, a view or another output still needs memory of its own.
  if (node.operands.empty() || is_repeated(graph_, node) || outputs_.contains(source)) {
    Builder builder(graph_);
    builder.origin = node.origin;
    source = builder.add(Op::copy, {source});
    graph_.outputs[output] = builder.reshape(source, builder.shape(graph_.outputs[output]));
  }
  outputs_[source] = output;
}

Site Partition::site(int first, int count) const {
  const int end = first + count;
  Site site;
  for (const Values& members : std::span(members_).subspan(first, count)) {
    for (Value member : members) {
      if (last_reader_[member] >= end || outputs_.contains(member)) site.outputs.push_back(member);
    }
  }
  auto [subgraph, leaves] = extract(graph_, site.outputs, [&](Value value) {
    const Value whole = graph_[value].op == Op::slice ? look_through_views(graph_, value) : value;
    return !is_repeated(graph_, graph_[whole]) && region_of_[whole] < first &&
           (whole == value || (graph_[whole].op != Op::weight && offset(value)));
  });
  site.region.graph = std::move(subgraph);
  site.inputs = std::move(leaves);
  for (Value input : site.inputs) {
    const Node& node = graph_[input];
    if (node.op == Op::weight && live_.contains(node.text("name"))) {
      site.region.live.insert(static_cast<int>(site.region.inputs.size()));
    }
    site.region.inputs.push_back(storage(input));
  }
  for (Value output : site.outputs) site.region.outputs.push_back(storage(output));
  return site;
}

bool Partition::is_in_place(const Site& site) const {
  const Graph& region = site.region.graph;
  for (size_t output = 0; output < site.outputs.size(); ++output) {
    for (size_t input = 0; input < site.inputs.size(); ++input) {
      if (home(site.inputs[input]) == home(site.outputs[output]) &&
          !only_updates(region, region.outputs[output], region.inputs[input])) {
        return true;
      }
    }
  }
  return false;
}

Value Partition::home(Value value) const {
  value = look_through_views(graph_, value);
  const auto found = homes_.find(value);
  return found == homes_.end() ? value : found->second;
}

std::optional<Expr> Partition::offset(Value value) const {
  const Value whole = look_through_views(graph_, value);
  if (whole == value) return 0;
  const Type& type = graph_[value].type;
  const auto view = strided_view(graph_, value, [&](Value v) { return v == whole; });
  if (!view || !is_dense(view->strides, type.shape)) return std::nullopt;
  const Expr bytes = view->offset * size_of(type.dtype);
  return is_multiple(bytes, Site::kSliceAlignment) ? std::optional(bytes) : std::nullopt;
}

std::optional<int> Partition::output_of(Value value) const {
  const auto found = outputs_.find(value);
  return found == outputs_.end() ? std::nullopt : std::optional(found->second);
}

Storage Partition::storage(Value value) const {
  value = home(value);
  if (graph_[value].op == Op::weight) return Storage::weight;
  const bool is_callers = graph_[value].op == Op::input || outputs_.contains(value);
  return is_callers ? Storage::caller : Storage::arena;
}

}  // namespace cupola
