#include "plan/emitter.h"

#include <algorithm>

#include "base/check.h"
#include "plan/notes.h"

namespace cupola {
namespace {

using Space = Operand::Space;

/// To copy a tensor of this size costs more than to call a library outside the recording.
constexpr int64_t kLargeBytes = 1 << 20;

/// Whether a library should have the caller's own tensors. It does if they are large, or if the
/// work is and would otherwise have a copy on either side.
bool calls_directly(const Problem& problem) {
  const Region& region = problem.region;
  int64_t all = 0;
  const auto of_caller = [&](const Values& values, const std::vector<Storage>& storages) {
    int64_t own = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const int64_t bytes = region.graph[values[i]].type.bytes().evaluate(problem.usual);
      all += bytes;
      own = std::max(own, storages[i] == Storage::caller ? bytes : 0);
    }
    return own;
  };
  const int64_t read = of_caller(region.graph.inputs, region.inputs);
  const int64_t written = of_caller(region.graph.outputs, region.outputs);
  return (read > 0 && written > 0 ? all : read + written) >= kLargeBytes;
}

/// The outputs that `input` goes into, if each of its elements goes only into the same one of
/// theirs.
std::optional<Values> pointwise_outputs(const Graph& graph, Value input) {
  std::vector<bool> reads(graph.size());
  reads[input] = true;
  for (Value value = input + 1; value < graph.size(); ++value) {
    const Node& node = graph[value];
    reads[value] =
        std::ranges::any_of(node.operands, [&](Value operand) { return reads[operand]; });
    if (reads[value] && category(node.op) != Category::scalar && node.op != Op::reshape) {
      return std::nullopt;
    }
  }
  Values outputs = graph.outputs;
  std::erase_if(outputs, [&](Value output) { return !reads[output]; });
  return outputs;
}

}  // namespace

Emitter::Emitter(const Backend& backend, const Problem& problem)
    : backend_(backend), problem_(problem), graph_(problem.region.graph), builder_(graph_) {
  Plan& plan = fragment_.plan;
  plan.target = problem.target;
  plan.usual = problem.usual;
  plan.variants.resize(1);
  for (Value input : graph_.inputs) plan.inputs.push_back(graph_[input].type);
  for (Value output : graph_.outputs) plan.outputs.push_back(graph_[output].type);
}

bool Emitter::is_weight(Value value) const {
  const auto is_input = [&](Value v) { return graph_[v].op == Op::input; };
  const auto [graph, leaves] = extract(graph_, {value}, is_input);
  // An index that may be out of range is checked in a call, where it can be reported.
  const bool may_fault = std::ranges::find(graph.nodes, Op::gather, &Node::op) != graph.nodes.end();
  const bool widens = std::ranges::any_of(graph.nodes, [&part = graph](const Node& node) {
    return node.op == Op::cast && is_narrow(part[node.operands[0]].type.dtype);
  });
  const bool is_unpacked = graph_[look_through_views(graph_, value)].op == Op::nibbles;
  return symbols_of(graph).empty() && !may_fault && !widens && !is_unpacked &&
         std::ranges::all_of(leaves, [&](Value leaf) {
           return problem_.region.inputs[graph_[leaf].integer("index")] == Storage::weight;
         });
}

bool Emitter::is_live(Value value) const {
  const Node& source = graph_[look_through_views(graph_, value)];
  return source.op == Op::input &&
         problem_.region.live.contains(static_cast<int>(source.integer("index")));
}

bool Emitter::is_placed(Value value) const {
  return graph_[value].op == Op::input || places_.contains(value);
}

Operand Emitter::place_of(Value value) {
  if (const auto found = places_.find(value); found != places_.end()) return found->second;
  const auto index = static_cast<int>(graph_[value].integer("index"));
  if (problem_.region.inputs[index] != Storage::weight) return {Space::input, index};
  return places_[value] = add_weight({{std::to_string(index)}, graph_[value].type.bytes().value()});
}

std::optional<Emitter::Strided> Emitter::view(Value value, User user) {
  const auto view = strided_view(graph_, value, [&](Value v) { return is_placed(v); });
  if (!view) return std::nullopt;
  Operand operand = place_of(view->base);
  if (user == User::library && is_hidden_from_libraries(operand)) return std::nullopt;
  operand.offset = view->offset * size_of(graph_[value].type.dtype);
  return Strided{operand, view->strides};
}

Operand Emitter::dense(Value value, User user) {
  const Type& type = graph_[value].type;
  const std::optional<Strided> in_place = view(value, user);
  if (in_place && is_dense(in_place->strides, type.shape) &&
      is_multiple(in_place->operand.offset, kAlignment)) {
    return in_place->operand;
  }
  if (is_weight(value)) return places_[value] = pack(value);
  const Operand copy = scratch(type.bytes());
  compute({value}, {copy});
  return places_[value] = copy;
}

Operand Emitter::result(Value value, User user) {
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    const Operand output{Space::output, i};
    if (graph_.outputs[i] == value && (user == User::kernel || !is_hidden_from_libraries(output))) {
      return places_[value] = output;
    }
  }
  return places_[value] = scratch(graph_[value].type.bytes());
}

void Emitter::replace(Value value, Value equal) {
  require(graph_[value].type == graph_[equal].type, "a replacement must keep the type");
  if (value != equal) replacements_[value] = equal;
}

Operand Emitter::scratch(Expr bytes) {
  variant().buffers.push_back(bytes);
  return {Space::buffer, static_cast<int>(variant().buffers.size()) - 1};
}

Operand Emitter::workspace(int64_t bytes) {
  variant().workspace = std::max(variant().workspace, bytes);
  return {Space::workspace};
}

void Emitter::add(Step step) { variant().steps.push_back(std::move(step)); }

void Emitter::describe(const Graph& work, std::string_view tactic) {
  Note& note = variant().steps.back().note;
  note = note_of(work, tactic);
  note_origins(note, work);
}

void Emitter::allow_in_place(Value result, Value input) {
  Step& step = variant().steps.back();
  const auto positions = [&](Value value) {
    while (!is_placed(value) && category(graph_[value].op) == Category::view) {
      value = graph_[value].operands[0];
    }
    std::vector<int> found;
    if (!is_placed(value) || is_weight(value)) return found;
    const Operand place = place_of(value);
    for (int i = 0; i < std::ssize(step.operands); ++i) {
      const Operand& operand = step.operands[i];
      if (operand.space == place.space && operand.index == place.index) found.push_back(i);
    }
    return found;
  };
  for (int written : positions(result)) {
    for (int read : positions(input)) step.overlays.push_back({written, read});
  }
}

void Emitter::allow_over_residuals(const Values& results) {
  const Graph& region = problem_.region.graph;
  for (Value input : region.inputs) {
    const std::optional<Values> outputs = pointwise_outputs(region, input);
    const auto is_result = [&](Value output) { return std::ranges::count(results, output) > 0; };
    if (!outputs || !std::ranges::all_of(*outputs, is_result)) continue;
    for (Value output : *outputs) allow_in_place(output, input);
  }
}

Subgraph Emitter::remainder(const Values& roots, const Values& given) const {
  return extract(
      graph_, roots,
      [&](Value value) { return std::ranges::count(given, value) > 0 || is_placed(value); },
      replacements_);
}

void Emitter::place(std::span<Operand> operands, const Values& leaves, const Values& roots) {
  for (Operand& operand : operands) {
    if (operand.space == Space::input) {
      operand = place_of(leaves[operand.index]);
    } else if (operand.space == Space::output) {
      operand = result(roots[operand.index]);
    }
  }
}

Fragment Emitter::finish() && {
  Values left;
  std::vector<Operand> destinations;
  for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
    const Operand output{Space::output, i};
    const auto place = places_.find(graph_.outputs[i]);
    if (place != places_.end() && place->second == output) continue;
    left.push_back(graph_.outputs[i]);
    destinations.push_back(output);
  }
  if (!left.empty()) compute(left, destinations);
  return std::move(fragment_);
}

bool Emitter::is_hidden_from_libraries(const Operand& operand) const {
  if (!operand.is_callers()) return false;
  const Region& region = problem_.region;
  const auto& storages = operand.space == Space::input ? region.inputs : region.outputs;
  return storages[operand.index] == Storage::caller && !calls_directly(problem_);
}

Operand Emitter::add_weight(Weight weight) {
  fragment_.plan.weights.push_back(std::move(weight));
  return {Space::weight, static_cast<int>(fragment_.plan.weights.size()) - 1};
}

Operand Emitter::pack(Value value) {
  const auto is_input = [&](Value v) { return graph_[v].op == Op::input; };
  const auto [graph, leaves] = extract(graph_, {value}, is_input);
  Weight weight{
      {}, graph_[value].type.bytes().value(), backend_.generic(graph, problem_, sources())};
  for (Value leaf : leaves) weight.sources.push_back(std::to_string(graph_[leaf].integer("index")));
  return add_weight(std::move(weight));
}

void Emitter::compute(const Values& values, const std::vector<Operand>& destinations) {
  const auto [graph, leaves] = remainder(values);
  Step step = backend_.generic(graph, problem_, sources());
  for (Operand& operand : step.operands) {
    if (operand.space == Space::input) {
      operand = place_of(leaves[operand.index]);
    } else if (operand.space == Space::output) {
      operand = destinations[operand.index];
    }
  }
  step.note = note_of(graph, backend_.tactics[0].name);
  add(std::move(step));
}

}  // namespace cupola
