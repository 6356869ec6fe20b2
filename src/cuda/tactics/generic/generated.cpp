// The generic tactic: one kernel printed from the region's scalar program. It is the right one for
// pointwise work, reductions and matrix-vector products. For other
// anchors it is slow, and serves as the reference.

#include <algorithm>
#include <bit>

#include "cuda/backend.h"
#include "cuda/jit/generate.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/generic/split_reductions.h"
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

/// Adds the splits of a region of reductions whose blocks leave much of the GPU idle, and allows
/// for that in the estimates of the `unsplit` proposals.
void add_splits(const Problem& problem, const Program& program, std::vector<Proposal>& unsplit) {
  constexpr int64_t kShortestPart = 32, kHalvesASector = 16;
  constexpr double kLoneBlockSpeedup = 2;  // Over its multiprocessor's share of the bandwidth.
  const int64_t multiprocessors = problem.target.multiprocessors;
  const int64_t rows = extent(program.row).evaluate(problem.usual);
  const int64_t columns = extent(program.column).evaluate(problem.usual);
  const Mapping likeliest = unsplit[0].config;
  const int64_t rows_at_once = likeliest.slots() * (likeliest.along_columns ? 1 : likeliest.width);
  const int64_t busy = (rows / rows_at_once + 1) * likeliest.cluster;
  const double share = static_cast<double>(busy) / problem.target.multiprocessors;
  double lost = roofline(problem) * (1 / (kLoneBlockSpeedup * share) - 1);
  if (rows == 0 || columns < 2 * kShortestPart) return;
  const Ints around = around_split(problem);
  // A row that lies in pieces is slow to sweep, unless it is held on chip and fills its sectors.
  const bool is_in_pieces = around[2] > 1 && around[1] < columns;
  const auto is_slow = [&] {
    const int64_t side_by_side = columns / around[1] * likeliest.slots();
    return !likeliest.is_streaming || side_by_side < kHalvesASector;
  };
  if (is_in_pieces && is_slow()) lost = std::max(lost, 0.) + roofline(problem);
  if (around[1] < 2 * kShortestPart || lost < 0.5 * kLaunchMicroseconds) return;

  const auto reductions = std::ranges::count_if(problem.region.graph.nodes, is_head);
  if (around[2] > 1 && reductions > 1) {
    // A norm whose rows lie side by side reads them once more for each reduction, split or not.
    const double again = 0.5 * static_cast<double>(reductions) * roofline(problem);
    for (Proposal& proposal : unsplit) proposal.microseconds += again;
  }
  double estimate = unsplit[0].microseconds + (2 * reductions - 1) * kLaunchMicroseconds;
  for (Proposal& proposal : unsplit) proposal.microseconds += lost;
  for (int64_t blocks : {4 * multiprocessors, multiprocessors, 16 * multiprocessors}) {
    const bool has_teams = likeliest.along_columns && !is_in_pieces;
    const int64_t wanted = blocks * (has_teams ? 1 : 128) / (around[0] * around[2]);
    const Json config{{"parts", std::bit_floor<uint64_t>(
                                    std::clamp<int64_t>(wanted, 2, around[1] / kShortestPart))}};
    if (config != unsplit.back().config) unsplit.push_back({config, estimate *= 1.05});
  }
}

/// Whether the region is a product of floats with few rows or columns, and a long sum.
bool is_long_and_narrow(const Problem& problem) {
  constexpr int64_t kLeastDepth = 8192, kMostLines = 4;
  const std::optional<Value> matmul = problem.region.anchor(Op::matmul);
  if (!matmul) return false;
  const Graph& graph = problem.region.graph;
  const Type& left = graph[graph[*matmul].operands[0]].type;
  const Ints result = evaluate(graph[*matmul].type.shape, problem.usual);
  return !is_narrow(left.dtype) && left.shape.back().evaluate(problem.usual) >= kLeastDepth &&
         std::min(result.back(), result.end()[-2]) <= kMostLines;
}

std::vector<Proposal> propose_mappings(const Problem& problem, const Program& program) {
  // Each tap of a `resample` also loads, and checks, a position and a weight for each axis.
  const auto products =
      (problem.region.anchor(Op::resample) ? 8 : 1) *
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

std::vector<Proposal> propose(const Problem& problem) {
  if (!has_program(problem.region.graph) || problem.region.anchor(Op::scatter)) return {};
  Emitter scratch(backend(), problem);
  const Program program = lower(arrange(problem.region, scratch).graph);
  std::vector<Proposal> proposals = propose_mappings(problem, program);
  if (problem.region.anchors().empty() || is_long_and_narrow(problem)) {
    add_splits(problem, program, proposals);
  }
  return proposals;
}

/// For pointwise work that is stored, such as a residual sum, and a norm of its rows. Those are
/// short enough to need no split.
std::vector<Proposal> propose_with_input(const Problem& problem) {
  constexpr int64_t kLongestRow = 16384;
  const Graph& graph = problem.region.graph;
  const auto reduction = std::ranges::find(graph.nodes, Op::reduce, &Node::op);
  if (!problem.region.anchors().empty() || reduction == graph.nodes.end() ||
      graph.outputs.size() < 2 || graph.outputs[0] > reduction - graph.nodes.begin()) {
    return {};
  }
  const Shape& swept = graph[reduction->operands[0]].type.shape;
  if (reduction->ints("axes") != Ints{std::ssize(swept) - 1} ||
      swept.back().range().max > kLongestRow ||
      std::ranges::any_of(graph.outputs, [&](Value v) { return graph[v].type.shape != swept; })) {
    return {};
  }
  return propose_mappings(problem, lower(graph));
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  if (config.contains("parts")) return split_reductions(problem, config["parts"], emitter);
  const Subgraph whole = arrange(problem.region, emitter);
  std::set<int> weights;
  for (int i = 0; i < std::ssize(whole.leaves); ++i) {
    if (emitter.is_weight(whole.leaves[i])) weights.insert(i);
  }
  Step step = generate_step(lower(whole.graph), config, emitter.sources(), weights);
  emitter.place(step.operands, whole.leaves, problem.region.graph.outputs);
  emitter.add(std::move(step));
}

}  // namespace

const Tactic kGenerated{"generated", propose, build};
const Tactic kGeneratedWithInput{"generated", propose_with_input, build, 2};

}  // namespace cupola::cuda
