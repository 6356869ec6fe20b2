#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::scan, problem); }

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value anchor = problem.region.anchors()[0];
  const Node& node = problem.region.graph[anchor];
  emitter.add({"cpu.scan",
               {{"dtype", node.type.dtype},
                {"shape", around_axis(node.type.shape, node.integer("axis"))},
                {"combine", node.text("combine")}},
               {emitter.dense(node.operands[0]), emitter.result(anchor)}});
}

}  // namespace

const Tactic kScan{"scan", propose, build};

}  // namespace cupola::cpu
