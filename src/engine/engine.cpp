#include "engine/engine.h"

#include "base/check.h"
#include "engine/evaluate.h"
#include "engine/places.h"
#include "passes/fold_constants.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// The tensors, other than the state_dict's, that running a recipe again would need: those that
/// are combined with one. A result that follows from such constants alone never changes.
HostTensors constants_for_refit(const Recipe& recipe, const HostTensors& weights) {
  const Graph& graph = recipe.graph;
  std::vector<bool> changes(graph.size()), needed(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    changes[value] = node.op == Op::weight
                         ? recipe.state_keys.contains(node.text("name"))
                         : std::ranges::any_of(node.operands, [&](Value v) { return changes[v]; });
  }
  HostTensors constants;
  for (Value value = graph.size() - 1; value >= 0; --value) {
    const Node& node = graph[value];
    if (!changes[value] && !needed[value]) continue;
    for (Value operand : node.operands) needed[operand] = true;
    if (node.op != Op::weight || changes[value]) continue;
    const auto& [type, bytes] = weights.at(node.text("name"));
    constants[node.text("name")] = {type, Bytes::own(std::string(bytes.view))};
  }
  return constants;
}

}  // namespace

Engine::Engine(Contents contents, Device* device)
    : contents_(std::move(contents)), signature_(plan()) {
  if (!device) return;
  executable_ = std::make_shared<Executable>(
      plan(), contents_.planned.binaries, *device,
      [&](const std::string& name) { return contents_.weights.at(name).bytes.view; });
}

Engine Engine::compile(const Model& model, const CompileOptions& options) {
  PlanOptions planning = options_for(options.place);
  planning.usual = model.usual;
  planning.level = options.level;
  planning.progress = options.progress;

  const PassContext context{
      options.precision, [&](const Graph& condition) { return holds(condition, model.weights); }};
  const auto [graph, recipe] = fold_constants(optimize(model.graph, context), model.state_keys);

  Contents contents{graph, recipe, options.level, {}, constants_for_refit(recipe, model.weights),
                    {}};
  const std::vector<HostTensor> folded = evaluate_constants(recipe.graph, model.weights);
  for (size_t i = 0; i < folded.size(); ++i) contents.weights[recipe.names[i]] = folded[i];

  contents.planned = make_plan(graph, contents.weights, planning);
  contents.planned.plan.input_names = model.input_names;
  return {std::move(contents), planning.device};
}

Json Engine::describe() const {
  const Variant& variant = plan().variant(plan().usual);
  const MemoryPlan memory = plan_memory(variant, plan().usual);
  Json steps = Json::array();
  for (const Step& step : variant.steps) steps.emplace_back(step.note)["kind"] = step.kind;
  return {{"target", plan().target},
          {"memory",
           {{"weights", weight_bytes(plan())},
            {"activations", memory.activations},
            {"workspace", memory.workspace}}},
          {"steps", steps},
          {"replanned", replanned_ ? Json(*replanned_) : Json()}};
}

}  // namespace cupola
