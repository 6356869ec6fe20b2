#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::sort, problem); }

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& builder = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = builder[anchor];
  const DType given = builder.dtype(node.operands[0]);
  const DType dtype = is_float(given) ? compute_type(given) : DType::i64;
  const Shape shape = around_axis(node.type.shape, node.type.rank() - 1);
  emitter.add({"cpu.sort",
               {{"dtype", dtype},
                {"shape", Shape{shape[0], shape[1]}},
                {"descending", node.integer("descending") != 0}},
               {emitter.dense(builder.cast(node.operands[0], dtype)), emitter.result(anchor)}});
}

}  // namespace

const Tactic kSort{"sort", propose, build};

}  // namespace cupola::cpu
