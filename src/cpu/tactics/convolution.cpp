#include <algorithm>

#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  return propose_for(Op::convolution, problem);
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& builder = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = builder[anchor];
  const DType dtype = task_type(emitter.graph(), node);
  const Value x = node.operands[0];
  Value filter = node.operands[1];
  const Shape& filter_shape = builder.shape(filter);
  const int64_t groups = node.integer("groups");

  const bool is_depthwise = groups > 1 && filter_shape[0] == groups && filter_shape.back() == 1;
  if (is_depthwise) {
    Ints order = identity_order(node.type.rank());
    std::ranges::rotate(order, order.begin() + 1);
    filter = builder.permute(filter, order);
  }
  emitter.add({is_depthwise ? "cpu.depthwise" : "cpu.convolution",
               {{"dtype", dtype},
                {"input", builder.shape(x)},
                {"filter", filter_shape},
                {"output", node.type.shape},
                {"strides", node.sizes("strides")},
                {"padding", node.sizes("padding")},
                {"dilations", node.sizes("dilations")},
                {"groups", groups}},
               {emitter.dense(builder.cast(x, dtype)), emitter.dense(builder.cast(filter, dtype)),
                computed_result(emitter, anchor)}});
}

}  // namespace

const Tactic kConvolution{"convolution", propose, build};

}  // namespace cupola::cpu
