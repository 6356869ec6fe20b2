#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::compact, problem); }

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value anchor = problem.region.anchors()[0];
  const Value mask = problem.region.graph[anchor].operands[0];
  emitter.add({"cpu.compact",
               {{"shape", problem.region.graph[mask].type.shape}},
               {emitter.dense(mask), emitter.result(anchor)}});
}

}  // namespace

const Tactic kCompact{"compact", propose, build};

}  // namespace cupola::cpu
