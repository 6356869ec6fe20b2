#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"
#include "ir/bags.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) { return propose_for(Op::bag, problem); }

/// A step for each table fills its own columns of the result.
void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  Operand result = emitter.result(anchor);
  for (const BagTable& table : tables_of(node)) {
    std::vector<Operand> operands{emitter.dense(table.rows),
                                  emitter.dense(b.cast(table.ids, DType::i64)),
                                  emitter.dense(b.cast(table.offsets, DType::i64)),
                                  result,
                                  {Operand::Space::fault}};
    if (table.weights) operands.push_back(emitter.dense(*table.weights));
    emitter.add({"cpu.bag",
                 {{"dtype", node.type.dtype},
                  {"mode", node.text("mode")},
                  {"table", b.shape(table.rows)},
                  {"ids", b.shape(table.ids)[0]},
                  {"offsets", b.shape(table.offsets)[0]},
                  {"output", node.type.shape},
                  {"skipped", table.skipped}},
                 std::move(operands)});
    result.offset = result.offset + b.shape(table.rows)[1] * size_of(node.type.dtype);
  }
}

}  // namespace

const Tactic kBag{"bag", propose, build};

}  // namespace cupola::cpu
