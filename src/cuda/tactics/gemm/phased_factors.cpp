#include "cuda/tactics/gemm/phased_factors.h"

#include "ir/phases.h"

namespace cupola::cuda {
namespace {

/// The rows of one phase: [images, pixels...].
Shape rows_of(const Node& convolution, const Phases& phases) {
  Shape rows(convolution.type.shape.begin(), convolution.type.shape.end() - 1);
  for (size_t i = 0; i < phases.counts.size(); ++i) rows[i + 1] = rows[i + 1] / phases.counts[i];
  return rows;
}

}  // namespace

bool has_phased_factors(const Emitter& emitter, Value anchor) {
  const Node& node = emitter.graph()[anchor];
  return summable_phases(emitter.graph(), node) && emitter.is_weight(node.operands[1]);
}

Factors phased_factors(Emitter& emitter, Value anchor) {
  Builder& b = emitter.builder();
  const Node& node = b[anchor];
  const Phases phases = summable_phases(b.graph(), node).value();
  // In the large image, a summed filter's taps are as far apart as a pixel repeats.
  const Value filters = summed_filters(b, node, phases);
  Shape stacked(b.shape(filters).begin() + 1, b.shape(filters).end());
  const Expr columns = std::exchange(stacked[0], stacked[0] * phases.total());
  Attributes attributes = node.attributes;
  attributes["dilations"] = to_shape(phases.counts);
  const auto [left, right] = factors_of(
      emitter, b.add(Op::convolution, {node.operands[0], b.reshape(filters, stacked)}, attributes));

  const Shape rows = rows_of(node, phases);
  const Expr depth = b.shape(left)[2];
  Shape split{rows[0]};
  Ints by_phase, others{0};
  for (size_t i = 0; i < phases.counts.size(); ++i) {
    others.push_back(std::ssize(split));
    by_phase.push_back(std::ssize(split) + 1);
    split.insert(split.end(), {rows[i + 1], phases.counts[i]});
  }
  others.push_back(std::ssize(split));
  split.push_back(depth);
  by_phase.insert(by_phase.end(), others.begin(), others.end());
  return {b.reshape(b.permute(b.reshape(left, split), by_phase),
                    {phases.total(), element_count(rows), depth}),
          b.reshape(right, {phases.total(), columns, depth})};
}

std::function<Expr(Expr, Expr)> phased_rows(const Graph& graph, Value anchor) {
  const Node& node = graph[anchor];
  const Phases phases = summable_phases(graph, node).value();
  return [counts = to_shape(phases.counts), rows = rows_of(node, phases),
          whole = Shape(node.type.shape.begin(), node.type.shape.end() - 1)](Expr phase, Expr row) {
    Shape at = unflatten(row, rows);
    const Shape offsets = unflatten(phase, counts);
    for (size_t i = 0; i < counts.size(); ++i) at[i + 1] = at[i + 1] * counts[i] + offsets[i];
    return flatten(at, whole);
  };
}

}  // namespace cupola::cuda
