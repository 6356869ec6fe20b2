// A scan as the kernel of generic/scan.cuh. A few long lines are cut into parts, each of which
// starts from the total of those before it.

#include "cuda/tactics/generic/scan.h"

#include <algorithm>
#include <bit>

#include "cuda/jit/parts.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// The elements that a member takes at a step.
constexpr int kItems = 16;
constexpr int64_t kPart = 4096;
/// A guess at what a team takes for each kItems a member.
constexpr double kStepMicroseconds = 1.5;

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

/// In parts, if their running `totals` are given.
Operand emit_scan(Value scan, std::optional<Operand> totals, const Problem& problem,
                  Emitter& emitter) {
  const Node& node = emitter.graph()[scan];
  const DType dtype = node.type.dtype;
  const Op combine = parse_op(node.text("combine"));
  const Shape axes = around_axis(node.type.shape, node.integer("axis"));
  const Shape taken =
      totals ? Shape{axes[0] * ceil_div(axes[1], kPart), min(axes[1], kPart), axes[2]} : axes;
  const Expr lines = taken[0] * taken[2];
  const int team = team_for(evaluate(taken, problem.usual), problem.target);
  const int threads = std::max(team, 256), slots = threads / team;
  const int width = width_for(axes, dtype);
  const int64_t longest = std::min<int64_t>(taken[1].range().max, INT32_MAX);
  const int64_t runs =
      std::clamp<int64_t>(ceil_div(longest, team * width).value(), 1, kItems / width);

  Builder& b = emitter.builder();
  const Part operand = lower_factor(emitter, b.transpose(b.reshape(node.operands[0], axes)), width);

  Instantiation text(emitter);
  text.include("generic/scan.cuh");
  text.config(dtype,
              {Constant::type("Team", fmt::format("Teams<{}, {}, {}>", threads, team,
                                                  axes[2] == 1 ? 1 : slots)),
               {"kRuns", runs},
               {"kWidth", width},
               {"kPart", totals ? kPart : 0}},
              {});
  const std::string from = print_factor(text, "Operand", operand, {.may_copy = false});
  const Operand result = emitter.result(scan);
  const std::vector<std::string> arguments{
      from,
      text.pointer("Config::Element", result),
      totals ? text.pointer("const Wide<Config::Element>", *totals) : "nullptr",
      text.size(lines),
      text.size(axes[1]),
      text.size(axes[2]),
      literal_text(identity(combine, dtype), dtype)};
  Writer& out = text.out();
  std::move(text).launch(ceil_div(lines, slots), {.threads = threads, .shared_bytes = 0}, [&] {
    out.line("scan<Config, op::{}>({});", combine, fmt::join(arguments, ", "));
  });
  return result;
}

/// The padding goes only into the total of a line's last part, which nothing reads.
Operand totals_of_parts(const Node& scan, const Problem& problem, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Shape axes = around_axis(scan.type.shape, scan.integer("axis"));
  const Expr parts = ceil_div(axes[1], kPart);
  const DType wide = compute_type(scan.type.dtype);
  const Value x = b.reshape(b.cast(scan.operands[0], wide), axes);
  const Value padded = b.pad(x, {axes[0], parts * kPart, axes[2]});
  return running_totals(b.reshape(padded, {axes[0], parts, kPart, axes[2]}),
                        parse_op(scan.text("combine")), wide, problem, emitter);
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
  if (axes[1] > 2 * kPart) {
    proposals.push_back({{{"in_parts", true}}, 3 * kLaunchMicroseconds + 1.6 * roofline(problem)});
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Value scan = problem.region.anchors()[0];
  store_if_transposed(problem.region.graph[scan].operands[0], emitter);
  std::optional<Operand> totals;
  if (config.at("in_parts")) totals = totals_of_parts(problem.region.graph[scan], problem, emitter);
  emit_scan(scan, totals, problem, emitter);
}

}  // namespace

void store_if_transposed(Value operand, Emitter& emitter) {
  const Graph work = emitter.remainder({operand}).graph;
  if (std::ranges::count(work.nodes, Op::permute, &Node::op) > 0) emitter.dense(operand);
}

Operand running_totals(Value parts, Op combine, DType dtype, const Problem& problem,
                       Emitter& emitter) {
  Builder& b = emitter.builder();
  const std::string name(format_as(combine));
  const Value totals = b.add(Op::reduce, {parts}, {{"axes", Shape{2}}, {"combine", name}});
  emitter.dense(totals);
  const Value scan =
      b.add(Op::scan, {b.cast(totals, dtype)}, {{"axis", int64_t{1}}, {"combine", name}});
  return emit_scan(scan, std::nullopt, problem, emitter);
}

const Tactic kScan{"scan", propose, build};

}  // namespace cupola::cuda
