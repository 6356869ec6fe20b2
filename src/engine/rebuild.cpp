#include "engine/rebuild.h"

#include <algorithm>

#include "base/check.h"
#include "engine/refit.h"
#include "ir/rewrite.h"
#include "plan/foreign.h"

namespace cupola {

void keep_source(Contents& contents, const Recipe& recipe, const Model& model,
                 const CompileOptions& options) {
  const std::vector<bool> changes = changes_with_state(recipe);
  if (std::ranges::none_of(recipe.graph.assumptions, [&](Value v) { return changes[v]; })) return;
  const Graph graph = without_dead_code(model.graph);
  contents.source = Json{
      {"graph", graph},
      {"precision", options.precision ? Json(*options.precision) : Json()},
      {"without",
       options.without}}.dump();
  for (const Node& node : graph.nodes) {
    if (node.op != Op::weight) continue;
    const std::string& name = node.text("name");
    if (recipe.state_keys.contains(name) || contents.constants.contains(name)) continue;
    const auto& [type, bytes] = model.weights.at(name);
    contents.constants[name] = {type, Bytes::own(std::string(bytes.view))};
  }
}

std::shared_ptr<CompiledModel> rebuild(const CompiledModel& engine, const HostTensors& state,
                                       const Progress& progress) {
  const Contents contents = engine.contents();
  if (contents.source.empty()) return nullptr;
  const Plan& plan = contents.plan;
  Model model{{}, contents.constants, {}, plan.input_names, plan.usual};
  model.code = foreign_code(contents.read_graph(), contents.binaries);
  for (const auto& [key, type] : engine.state_types()) {
    require<InputError>(state.contains(key) && state.at(key).type == type,
                        "the state_dict has no '{}' that fits the engine", key);
    model.weights[key] = state.at(key);
    model.state_keys.insert(key);
  }

  const auto executable = engine.executable();
  CompileOptions options{executable ? executable->device().name() : plan.target.architecture,
                         std::nullopt, contents.level, progress};
  options.may_widen_fp8 = true;
  explain_damage("cannot refit the engine", [&] {
    const Json source = Json::parse(contents.source);
    model.graph = read_graph(source.at("graph"), plan, model.weights);
    const Json& precision = source.at("precision");
    if (!precision.is_null()) options.precision = precision.get<DType>();
    source.at("without").get_to(options.without);
  });
  return CompiledModel::compile(model, options);
}

}  // namespace cupola
