#include "cpu/tactics/matmul.h"

#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::matmul, problem); }

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  multiply(emitter, problem.region.anchors()[0]);
}

}  // namespace

void multiply(Emitter& emitter, Value anchor) {
  Builder& builder = emitter.builder();
  const DType dtype = task_type(emitter.graph(), builder[anchor]);
  Value a = builder[anchor].operands[0];
  const Value b = builder[anchor].operands[1];
  const Expr depth = builder.shape(a).back();

  Shape shape = builder.shape(anchor);
  if (builder.type(b).rank() == 2) {
    // The whole batch meets one matrix, so it is one product with more rows.
    shape = {element_count(std::span(shape).first(shape.size() - 1)), shape.back()};
    a = builder.reshape(a, {shape[0], depth});
  }
  const Emitter::Strided left = strided(emitter, a, dtype, Contiguous::last);
  const Emitter::Strided right = strided(emitter, b, dtype, Contiguous::either_of_last_two);
  emitter.add({"cpu.matmul",
               {{"dtype", dtype},
                {"shape", shape},
                {"depth", depth},
                {"a_strides", left.strides},
                {"b_strides", right.strides}},
               {left.operand, right.operand, computed_result(emitter, anchor)}});
}

const Tactic kMatmul{"matmul", propose, build};

}  // namespace cupola::cpu
