// A scan as the kernel of generic/scan.cuh: once, or for a few long lines, on their parts and again
// on the parts' totals.

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "cuda/jit/kernel.h"
#include "cuda/jit/printer.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/tactics.h"
#include "plan/emitter.h"

namespace cupola::cuda {
namespace {

/// The elements that a member takes at a step.
constexpr int kItems = 16;
constexpr int64_t kPart = 2048;
/// A guess at what a team takes for each kItems a member.
constexpr double kStepMicroseconds = 1.5;

constexpr std::string_view kSource = R"(#include "generic/scan.cuh"

extern "C" __global__ void __launch_bounds__({threads})
kernel(const {type}* from, {type}* to, i64 lines, i64 length, i64 inner) {{
  scan<Teams<{threads}, {team}, {stride}>, {runs}, {width}, {type}, op::{combine}>(
      from, to, lines, length, inner, {identity});
}}
)";

/// The threads that share a line of [outer, length, inner].
int team_for(const Ints& axes, const Target& target) {
  // Lines that lie side by side coalesce, so they share a block and need teams only if few.
  const int64_t busy = int64_t{target.multiprocessors} * 512;
  const int64_t most =
      axes[2] == 1 ? 512 : std::clamp<int64_t>(busy / (axes[0] * axes[2] + 1), 1, 64);
  // A contiguous line needs enough neighbours to fill its sectors.
  const int64_t wanted = std::max(ceil_div(axes[1], kItems).value(),
                                  axes[2] == 1 ? std::min<int64_t>(axes[1] / 8, 8) : 1);
  return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted, 1, most)));
}

/// The most adjacent elements of a line that move as one.
int width_for(const Shape& axes, DType dtype) {
  int width = axes[2] == 1 ? static_cast<int>(kAlignment / size_of(dtype)) : 1;
  while (width > 1 && !is_multiple(axes[1], width)) width /= 2;
  return width;
}

void emit_scan(Value scan, const Problem& problem, Emitter& emitter) {
  const Node& node = emitter.graph()[scan];
  const DType dtype = node.type.dtype;
  const Op combine = parse_op(node.text("combine"));
  const Shape axes = around_axis(node.type.shape, node.integer("axis"));
  const Expr lines = axes[0] * axes[2];
  const int team = team_for(evaluate(axes, problem.usual), problem.target);
  const int threads = std::max(team, 256), slots = threads / team;
  const int width = width_for(axes, dtype);
  const int64_t longest = std::min<int64_t>(axes[1].range().max, INT32_MAX);
  const int64_t runs =
      std::clamp<int64_t>(ceil_div(longest, team * width).value(), 1, kItems / width);

  using fmt::arg;
  emitter.add(to_step(
      {.source = fmt::format(kSource, arg("threads", threads), arg("team", team),
                             arg("stride", axes[2] == 1 ? 1 : slots), arg("runs", runs),
                             arg("width", width), arg("type", dtype), arg("combine", combine),
                             arg("identity", literal_text(identity(combine, dtype), dtype))),
       .operands = {emitter.dense(node.operands[0]), emitter.result(scan)},
       .sizes = {lines, axes[1], axes[2]},
       .grid = {ceil_div(lines, slots), 1, 1},
       .threads = threads},
      emitter.sources()));
}

/// Leaves it to the emitter to combine each part with the total of those before it.
void emit_in_parts(Value scan, const Problem& problem, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[scan];
  const Shape axes = around_axis(node.type.shape, node.integer("axis"));
  const Expr parts = ceil_div(axes[1], kPart);
  const Shape padded{axes[0], parts * kPart, axes[2]}, cut{axes[0], parts, kPart, axes[2]};
  const auto scanned = [&](Value x, int64_t axis) {
    const Value result = b.add(Op::scan, {x}, {{"axis", axis}, {"combine", node.text("combine")}});
    emit_scan(result, problem, emitter);
    return result;
  };

  const Value x = b.reshape(b.cast(node.operands[0], compute_type(node.type.dtype)), axes);
  const Value within = scanned(b.reshape(b.pad(x, padded), cut), 2);
  const Value totals = scanned(b.slice(within, 2, kPart - 1, 1), 1);
  const Value before = b.add(Op::pad, {totals}, {{"low", Shape{0, 1, 0, 0}}}, b.type(totals));
  const Value part = b.add(Op::iota, {}, {{"axis", int64_t{1}}}, {DType::i64, cut});
  const Value whole =
      b.add(Op::where,
            {b.cast(part, DType::boolean),
             b.add(parse_op(node.text("combine")), {b.broadcast(before, cut), within}), within});
  const Value unpadded = b.slice(b.reshape(whole, padded), 1, 0, axes[1]);
  emitter.replace(scan, b.cast(b.reshape(unpadded, node.type.shape), node.type.dtype));
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::scan);
  if (!anchor) return {};
  const Node& node = problem.region.graph[*anchor];
  const Ints axes = evaluate(around_axis(node.type.shape, node.integer("axis")), problem.usual);
  const int64_t steps = axes[1] / team_for(axes, problem.target) / kItems;
  const double walk = static_cast<double>(steps) * kStepMicroseconds;
  std::vector<Proposal> proposals{
      {{{"in_parts", false}}, kLaunchMicroseconds + std::max(1.3 * roofline(problem), walk)}};
  if (axes[1] > 4 * kPart) {
    proposals.push_back({{{"in_parts", true}}, 5 * kLaunchMicroseconds + 5 * roofline(problem)});
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto emit = config.at("in_parts").get<bool>() ? emit_in_parts : emit_scan;
  emit(problem.region.anchors()[0], problem, emitter);
}

}  // namespace

const Tactic kScan{"scan", propose, build};

}  // namespace cupola::cuda
