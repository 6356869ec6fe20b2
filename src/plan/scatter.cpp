#include "plan/scatter.h"

#include "plan/notes.h"

namespace cupola {
namespace {

/// Adds a generic step that writes `value` to the region's `output`.
void write(Value value, Value output, const Backend& backend, const Problem& problem,
           Emitter& emitter) {
  const auto [graph, leaves] = extract(problem.region.graph, {value}, [&](Value v) {
    return problem.region.graph[v].op == Op::input;
  });
  Step step = backend.generic(graph, problem, emitter.sources());
  step.note = note_of(graph, backend.tactics[0].name);
  emitter.place(step.operands, leaves, {output});
  emitter.add(std::move(step));
}

}  // namespace

void copy_base(Value scatter, const Backend& backend, const Problem& problem, Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  const Value base = graph[scatter].operands[0];
  if (!graph[base].is_blank()) write(base, scatter, backend, problem, emitter);
}

std::optional<Fragment> without_base_copies(Fragment fragment, const Graph& region) {
  const auto copies_base = [&](const Step& step) {
    const Operand& to = step.operands.back();
    return step.note.ops == std::vector<std::string>{"copy"} &&
           to.space == Operand::Space::output && region[region.outputs[to.index]].op == Op::scatter;
  };
  if (std::erase_if(fragment.plan.variants[0].steps, copies_base) == 0) return std::nullopt;
  return fragment;
}

void apply_updates(const Backend& backend, const Problem& problem, Emitter& emitter) {
  const Value scatter = problem.region.graph.outputs[0];
  write(scatter, scatter, backend, problem, emitter);
}

}  // namespace cupola
