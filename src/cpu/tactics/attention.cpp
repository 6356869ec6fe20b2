#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  return propose_for(Op::attention, problem);
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = graph[anchor];
  const DType dtype = compute_type(node.type.dtype);

  std::vector<Operand> operands;
  std::vector<Shape> strides;
  const auto add = [&](Value value, DType as, Contiguous contiguous) {
    Emitter::Strided view = strided(emitter, value, as, contiguous);
    operands.push_back(view.operand);
    strides.push_back(std::move(view.strides));
  };
  for (Value value : std::span(node.operands).first(3)) add(value, dtype, Contiguous::last);
  const Masking masking = Masking::of(graph, node);
  if (masking.mask) add(*masking.mask, DType::boolean, Contiguous::none);
  if (masking.bias) add(*masking.bias, dtype, Contiguous::none);
  operands.push_back(computed_result(emitter, anchor));
  Step step{"cpu.attention",
            {{"dtype", dtype},
             {"query", graph[node.operands[0]].type.shape},
             {"value", graph[node.operands[2]].type.shape},
             {"scale", node.real("scale")},
             {"causal", node.integer("causal") != 0},
             {"strides", strides},
             {"boolean_mask", masking.mask.has_value()}},
            std::move(operands)};
  if (masking.applied_to(node).attributes != Masking().applied_to(node).attributes) {
    step.kind = "cpu.masked_attention";
    step.parameters.update({{"fill", scalar_to_json(masking.fill)},
                            {"future", masking.hides_future},
                            {"replaces", masking.replaces},
                            {"safe", masking.is_safe}});
  }
  if (const std::optional<WeightGrid> grid = WeightGrid::of(node)) {
    step.kind = "cpu.quantized_attention";
    step.parameters.update({{"step", grid->step}, {"top", grid->top}});
  }
  emitter.add(std::move(step));
}

}  // namespace

const Tactic kAttention{"attention", propose, build};

}  // namespace cupola::cpu
