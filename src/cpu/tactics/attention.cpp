#include "cpu/tactics/anchor.h"
#include "cpu/tactics/matmul.h"
#include "cpu/tactics/tactics.h"
#include "ir/edit.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  return propose_for(Op::attention, problem);
}

/// Stores the products, and has the emitter read an attention whose bias is all of its scores in
/// place of one with an edit. Returns that.
Value without_edit(Emitter& emitter, Value anchor) {
  Builder& b = emitter.builder();
  Node node = b[anchor];
  Masking masking = Masking::of(b.graph(), node);
  if (!masking.edit) return anchor;
  const Type scores = products_type(*masking.edit);
  const Expr groups = b.shape(node.operands[1])[2];
  const auto by_group = [&](Value x) {
    const Shape shape = b.shape(x);
    x = b.permute(b.cast(x, compute_type(b.dtype(x))), {0, 2, 1, 3});
    return b.reshape(x, {shape[0], groups, shape[2] / groups * shape[1], shape[3]});
  };
  const Value products = b.add(Op::matmul, {by_group(node.operands[0]), by_group(node.operands[1])},
                               {{"tf32", int64_t{0}}});
  multiply(emitter, products);
  const Value scaled = b.add(Op::mul, {products, b.literal(node.real("scale"), b.type(products))});
  masking = with_edit_as_bias(b, masking, b.reshape(b.cast(scaled, scores.dtype), scores.shape));
  for (Value& heads : std::span(node.operands).first(2)) {
    Type type = b.type(heads);
    type.shape[3] = 1;
    heads = b.literal(0, type);
  }
  node = masking.applied_to(node);
  const Value plain = b.clone(node, node.operands);
  emitter.replace(anchor, plain);
  return plain;
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const Value anchor = without_edit(emitter, problem.region.anchors()[0]);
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
