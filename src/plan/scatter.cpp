#include "plan/scatter.h"

#include "plan/notes.h"

namespace cupola {
namespace {

/// Adds a generic step that writes `value` to the region's output.
void write(Value value, const Backend& backend, const Problem& problem, Emitter& emitter) {
  const auto [graph, leaves] = extract(problem.region.graph, {value}, [&](Value v) {
    return problem.region.graph[v].op == Op::input;
  });
  Step step = backend.generic(graph, problem, emitter.sources());
  step.note = note_of(graph, backend.tactics[0].name);
  emitter.place(step.operands, leaves, problem.region.graph.outputs);
  emitter.add(std::move(step));
}

}  // namespace

void copy_base(const Backend& backend, const Problem& problem, Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  write(graph[graph.outputs[0]].operands[0], backend, problem, emitter);
}

void apply_updates(const Backend& backend, const Problem& problem, Emitter& emitter) {
  write(problem.region.graph.outputs[0], backend, problem, emitter);
}

}  // namespace cupola
