// Recurrent layers and Fourier transforms.

#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"
#include "ir/fourier.h"

namespace cupola::cpu {
namespace {

template <Op kOp>
std::vector<Proposal> propose(const Problem& problem) {
  return propose_for(kOp, problem);
}

void build_recurrence(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const DType dtype = compute_type(node.type.dtype);
  Shape shape = b.shape(node.operands[0]);
  shape.back() = node.type.shape.back();
  std::vector<Operand> operands;
  for (Value operand : node.operands) operands.push_back(emitter.dense(b.cast(operand, dtype)));
  operands.push_back(computed_result(emitter, anchor));
  emitter.add({"cpu.recurrence",
               {{"dtype", dtype}, {"shape", shape}, {"cell", node.text("cell")}},
               std::move(operands)});
}

void build_fourier(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Values steps = axis_by_axis(b, anchor);
  for (Value step : steps) {
    const Fourier fourier(b.graph(), b[step]);
    emitter.add({"cpu.fourier",
                 {{"dtype", b.dtype(step)},
                  {"shape", around_axis(fourier.shape, fourier.axes[0])},
                  {"transform", b[step].text("transform")}},
                 {emitter.dense(b[step].operands[0]),
                  emitter.result(step == steps.back() ? anchor : step)}});
  }
}

}  // namespace

const Tactic kRecurrence{"recurrent", propose<Op::recurrence>, build_recurrence};
const Tactic kFourier{"fourier", propose<Op::fourier>, build_fourier};

}  // namespace cupola::cpu
