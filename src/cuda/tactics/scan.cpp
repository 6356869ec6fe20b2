// A scan as one kernel, which instantiates scan.cuh.

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "cuda/jit/kernel.h"
#include "cuda/jit/printer.h"
#include "cuda/tactics/tactics.h"
#include "plan/emitter.h"

namespace cupola::cuda {
namespace {

constexpr int kItems = 8;

constexpr std::string_view kSource = R"(#include "scan.cuh"

extern "C" __global__ void __launch_bounds__({threads})
kernel(const {type}* from, {type}* to, i64 lines, i64 length, i64 inner) {{
  scan<Teams<{threads}, {team}, {stride}>, {items}, {type}, op::{combine}>(
      from, to, lines, length, inner, {identity});
}}
)";

Shape axes_of(const Node& scan) { return around_axis(scan.type.shape, scan.integer("axis")); }

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::scan);
  if (!anchor) return {};
  const Ints axes = evaluate(axes_of(problem.region.graph[*anchor]), problem.usual);
  // Lines that lie side by side coalesce, so they share a block and need teams only if few.
  const int64_t busy = int64_t{problem.target.multiprocessors} * 512;
  const int64_t most =
      axes[2] == 1 ? 512 : std::clamp<int64_t>(busy / (axes[0] * axes[2] + 1), 1, 64);
  const auto team = std::bit_ceil<uint64_t>(std::clamp<int64_t>(axes[1] / kItems, 1, most));
  return {{{{"team", team}}, kLaunchMicroseconds + 2 * roofline(problem)}};
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Value anchor = problem.region.anchors()[0];
  const Node& node = problem.region.graph[anchor];
  const DType dtype = node.type.dtype;
  const Op combine = parse_op(node.text("combine"));
  const Shape axes = axes_of(node);
  const Expr lines = axes[0] * axes[2];
  const int team = config.at("team"), threads = std::max(team, 256), slots = threads / team;

  using fmt::arg;
  emitter.add(to_step(
      {.source = fmt::format(kSource, arg("threads", threads), arg("team", team),
                             arg("stride", axes[2] == 1 ? 1 : slots), arg("items", kItems),
                             arg("type", dtype), arg("combine", combine),
                             arg("identity", literal_text(identity(combine, dtype), dtype))),
       .operands = {emitter.dense(node.operands[0]), emitter.result(anchor)},
       .sizes = {lines, axes[1], axes[2]},
       .grid = {ceil_div(lines, slots), 1, 1},
       .threads = threads},
      emitter.sources()));
}

}  // namespace

const Tactic kScan{"scan", propose, build};

}  // namespace cupola::cuda
