#include "cuda/tactics/attention/result.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/masking.h"

namespace cupola::cuda {
namespace {

using Form = AttentionTiling::Form;

/// The elements that the mma form, and so a merge, stores at a time.
constexpr int64_t kRun = 4;

}  // namespace

std::optional<Order> order_of(const Emitter& emitter, const Values& outputs, Value anchor) {
  const Shape& shape = emitter.graph()[anchor].type.shape;
  const Subgraph rest = emitter.remainder(outputs, {anchor});
  const Shape& stored = emitter.graph()[outputs[0]].type.shape;
  const auto differs = [&](Value output) { return rest.graph[output].type.shape != stored; };
  if (element_count(stored) != element_count(shape) || element_count(shape) == 0 ||
      std::ranges::any_of(rest.graph.nodes, is_head) ||
      std::ranges::any_of(rest.graph.outputs, differs)) {
    return std::nullopt;
  }
  const Program program = lower(rest.graph);
  const auto reads_only = [&](Expr position) {
    return std::ranges::all_of(program.code, [&](const Instruction& x) {
      return x.kind != Instruction::Kind::load || rest.leaves[x.buffer] != anchor ||
             (x.guards.empty() && x.position == position);
    });
  };
  if (reads_only(program.row)) return Order::tokens_outside;
  Shape at = unflatten(program.row, Shape{shape[0], shape[2], shape[1], shape[3]});
  std::swap(at[1], at[2]);
  return reads_only(flatten(at, shape)) ? std::optional(Order::heads_outside) : std::nullopt;
}

AttentionResult::AttentionResult(const Emitter& emitter, Value anchor,
                                 const AttentionTiling& tiling)
    : anchor_(anchor), type_(emitter.graph()[anchor].type), tiling_(tiling) {
  if (type_.dtype == DType::f64 || type_.shape[3] == 0) return;
  const Values& outputs = emitter.graph().outputs;
  const std::optional<Order> fused = order_of(emitter, outputs, anchor);
  order_ = fused.value_or(order_);
  Shape shape = type_.shape;
  if (has_heads_outside()) std::swap(shape[1], shape[2]);
  const Results results{.values = fused ? outputs : Values{anchor},
                        .batches = shape[0] * shape[1],
                        .groups = 1,
                        .rows = shape[2],
                        .columns = shape[3],
                        .sums = anchor};
  const bool is_narrow = size_of(emitter.graph()[results.values[0]].type.dtype) <= 2;
  const int64_t widest = tiling.form == Form::wgmma && is_narrow         ? 8
                         : tiling.form == Form::fma && tiling.split == 1 ? 2
                                                                         : kRun;
  epilogue_ = Epilogue::storing(emitter, results, widest);
}

std::string AttentionResult::print(Instantiation& text) const {
  if (epilogue_) return epilogue_->print(text, "Epilogue");
  text.admit(lines());
  const std::string data = text.pointer(format_as(type_.dtype), text.emitter().result(anchor_));
  return fmt::format("attention::Dense<Config>{{{}, {}}}", data, text.size(type_.shape[2]));
}

AttentionResult::Partials AttentionResult::allocate_partials(Emitter& emitter, Expr tiles,
                                                             const Bindings& usual) const {
  const Expr blocks = tiles.evaluate(usual) * tiling_.split;
  const Graph& graph = emitter.graph();
  const Expr key_tiles = ceil_div(graph[graph[anchor_].operands[1]].type.shape[1], tiling_.keys);
  const Expr split = min(max(min(blocks / max(tiles, 1), key_tiles), 1), tiling_.split);
  const Expr parts = min(lines() * tiling_.split, max(lines(), blocks * tiling_.queries));
  const Expr part = round_up(type_.shape[3], kRun) + kRun;
  return {emitter.scratch(parts * part * size_of(compute_type(type_.dtype))), split};
}

std::string AttentionResult::pass_partials(Instantiation& text, const Partials& partials) const {
  text.admit(lines());
  const std::string data = text.pointer(format_as(compute_type(type_.dtype)), partials.data);
  return fmt::format("attention::Partials<Config>{{{}, {}}}", data, text.size(partials.split));
}

void AttentionResult::merge(Emitter& emitter, const Partials& partials,
                            std::vector<Constant> constants) const {
  constexpr int kThreads = 128, kPartsEach = 4;
  const int lanes =
      std::min(static_cast<int>(std::bit_ceil<unsigned>(tiling_.split / kPartsEach)), 32);
  const int64_t width = type_.shape[3].value();
  const Expr runs = lines() * (epilogue_ ? width / std::gcd(width, kRun) : width);

  Instantiation text(emitter);
  text.describe("attention", "merge");
  text.include("attention/partials.cuh");
  constants.emplace_back("kLanes", lanes);
  constants.emplace_back("kThreads", kThreads);
  text.config(type_.dtype, constants, {});
  text.admit(runs);
  const Node& node = emitter.graph()[anchor_];
  // A softmax over no keys at all gives no NaN.
  const std::string is_safe =
      Masking::of(emitter.graph(), node).is_safe
          ? "true"
          : text.size(emitter.graph()[node.operands[1]].type.shape[1]) + " == 0";
  const std::vector arguments{pass_partials(text, partials),
                              text.size(type_.shape[0]),
                              text.size(type_.shape[1]),
                              text.size(type_.shape[2]),
                              is_safe,
                              print(text)};
  Writer& out = text.out();
  std::move(text).launch(ceil_div(runs, kThreads / lanes), {kThreads, 0}, [&] {
    out.line("attention::merge<Config>({}, {});", kOwnTile, fmt::join(arguments, ", "));
  });
}

}  // namespace cupola::cuda
