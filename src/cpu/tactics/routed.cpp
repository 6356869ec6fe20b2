#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::routed, problem); }

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const DType dtype = compute_type(node.type.dtype);
  const Operand input = emitter.dense(b.cast(node.operands[0], dtype));
  const Emitter::Strided stack =
      strided(emitter, node.operands[1], dtype, Contiguous::either_of_last_two);
  const Operand ids = emitter.dense(node.operands[2]);
  emitter.add(
      {"cpu.routed",
       {{"dtype", dtype},
        {"rows", node.type.shape[0]},
        {"stack", b.shape(node.operands[1])},
        {"strides", stack.strides}},
       {input, stack.operand, ids, computed_result(emitter, anchor), {Operand::Space::fault}}});
}

}  // namespace

const Tactic kRouted{"routed", propose, build};

}  // namespace cupola::cpu
