#include "cpu/cpu.h"
#include "cpu/tactics/tactics.h"
#include "fuse/overlays.h"
#include "plan/scatter.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  // How far an interpreted anchor is from the peak rate.
  constexpr double kSlowdown = 20;
  if (!has_program(problem.region.graph)) return {};
  const double slowdown = problem.region.anchors().empty() ? 1 : kSlowdown;
  return {{Json::object(), slowdown * kLaunchMicroseconds}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  if (!problem.region.anchor(Op::scatter)) return;
  copy_base(problem.region.graph.outputs[0], backend(), problem, emitter);
  apply_updates(backend(), problem, emitter);
}

}  // namespace

const Tactic kGeneric{"generic", propose, build};

Step generic_step(const Graph& graph, const Problem& /*problem*/, Sources& /*sources*/) {
  const Program program = lower(graph);
  std::vector<Operand> operands;
  Shape elements;
  const auto add = [&](Operand::Space space, const Values& tensors) {
    for (int i = 0; i < std::ssize(tensors); ++i) {
      operands.push_back({space, i});
      elements.push_back(graph[tensors[i]].type.elements());
    }
  };
  add(Operand::Space::input, graph.inputs);
  add(Operand::Space::output, graph.outputs);
  if (program.can_fault()) operands.push_back({Operand::Space::fault});
  Step step{"cpu.program", {{"program", program}, {"elements", elements}}, std::move(operands)};
  // The interpreter reads an input where it lies until its last store, and may begin a sweep anew.
  if (program.stores.size() > 1 || !program.column_shape.empty()) return step;
  for (const auto& [output, input] : overlays_of(program)) {
    step.overlays.push_back({static_cast<int>(graph.inputs.size()) + output, input});
  }
  return step;
}

}  // namespace cupola::cpu
