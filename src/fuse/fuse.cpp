#include "fuse/fuse.h"

#include "fuse/decompose.h"
#include "fuse/group.h"
#include "ir/analysis.h"
#include "ir/builder.h"

namespace cupola {

Partition::Partition(const Graph& graph) : graph_(decompose(graph)) {
  // An output that is an input, a weight, a view or another output still needs memory of its own.
  Builder builder(graph_);
  Values stored;
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    Value& output = graph_.outputs[i];
    if (graph_[output].type.elements() == 0) continue;
    Value source = look_through_reshapes(graph_, output);
    const Node& node = graph_[source];
    if (node.operands.empty() || is_repeated(graph_, node) || outputs_.contains(source)) {
      builder.origin = node.origin;
      source = builder.add(Op::copy, {source});
      output = builder.reshape(source, graph_[output].type.shape);
    }
    outputs_[source] = i;
    stored.push_back(source);
  }

  members_ = group(graph_, stored);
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

Site Partition::site(int first, int count) const {
  const int end = first + count;
  Site site;
  for (const Values& members : std::span(members_).subspan(first, count)) {
    for (Value member : members) {
      if (last_reader_[member] >= end || outputs_.contains(member)) site.outputs.push_back(member);
    }
  }
  auto [subgraph, leaves] = extract(graph_, site.outputs, [&](Value value) {
    return !is_repeated(graph_, graph_[value]) && region_of_[value] < first;
  });
  site.region.graph = std::move(subgraph);
  site.inputs = std::move(leaves);
  for (Value input : site.inputs) site.region.inputs.push_back(storage(input));
  for (Value output : site.outputs) site.region.outputs.push_back(storage(output));
  return site;
}

std::optional<int> Partition::output_of(Value value) const {
  const auto found = outputs_.find(value);
  return found == outputs_.end() ? std::nullopt : std::optional(found->second);
}

Storage Partition::storage(Value value) const {
  if (graph_[value].op == Op::weight) return Storage::weight;
  const bool is_callers = graph_[value].op == Op::input || outputs_.contains(value);
  return is_callers ? Storage::caller : Storage::arena;
}

}  // namespace cupola
