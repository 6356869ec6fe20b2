// The generic tactic: one kernel printed from the region's scalar program. It is the right one for
// pointwise work, reductions, pools, depthwise convolutions and matrix-vector products. For other
// anchors it is slow, and serves as the reference.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/jit/generate.h"
#include "cuda/tactics/tactics.h"
#include "plan/emitter.h"

namespace cupola::cuda {
namespace {

/// The multiply-adds in a microsecond of one multiprocessor that loads both factors of each.
constexpr double kProductsPerMicrosecond = 16e3;

/// Neighbouring threads take neighbouring channels, so a depthwise filter is stored that way.
void pack_depthwise_filter(const Region& region, Emitter& emitter) {
  const std::optional<Value> convolution = region.anchor(Op::convolution);
  if (!convolution) return;
  Builder& b = emitter.builder();
  const Value filter = b[*convolution].operands[1];
  if (b.shape(filter).back() != 1 || !emitter.is_weight(filter)) return;
  Ints order = identity_order(b.type(filter).rank());
  std::ranges::rotate(order, order.begin() + 1);
  const Value packed = b.permute(filter, order);
  emitter.dense(packed);
  emitter.replace(filter, b.permute(packed, inverse_order(order)));
}

/// The region as it is lowered, once its weights are packed.
Subgraph arrange(const Region& region, Emitter& emitter) {
  pack_depthwise_filter(region, emitter);
  return emitter.remainder(region.graph.outputs);
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!has_program(problem.region.graph) || problem.region.anchor(Op::scatter)) return {};
  Emitter rehearsal(backend(), problem);
  const Program program = lower(arrange(problem.region, rehearsal).graph);

  const auto products =
      static_cast<double>((extent(program.row) * extent(program.column)).evaluate(problem.usual));
  const double arithmetic = problem.region.anchors().empty() ? 0
                                                             : products / kProductsPerMicrosecond /
                                                                   problem.target.multiprocessors;
  double estimate = 0.75 * kLaunchMicroseconds + std::max(1.2 * roofline(problem), arithmetic);
  std::vector<Proposal> proposals;
  for (const Mapping& mapping : mappings(program, problem.target, problem.usual)) {
    proposals.push_back({mapping, estimate});
    estimate *= 1.05;
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Subgraph whole = arrange(problem.region, emitter);
  std::set<int> weights;
  for (int i = 0; i < std::ssize(whole.leaves); ++i) {
    if (emitter.is_weight(whole.leaves[i])) weights.insert(i);
  }
  Step step = to_step(generate(lower(whole.graph), config, weights), emitter.sources());
  emitter.place(step.operands, whole.leaves, problem.region.graph.outputs);
  emitter.add(std::move(step));
}

}  // namespace

const Tactic kGenerated{"generated", propose, build};

}  // namespace cupola::cuda
