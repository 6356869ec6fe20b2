// Products of a few rows by large weights, which take as long as reading those does. One kernel has
// all the products of one input, the norm before them, and the norms of heads, scalar work and
// scatters after them.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemv/prologue.h"
#include "cuda/tactics/gemv/tiling.h"
#include "cuda/tactics/tactics.h"
#include "plan/scatter.h"

namespace cupola::cuda {
namespace gemv {
namespace {

/// Smaller weights may well belong to a model that stays in the L2 cache.
constexpr int64_t kLargeBytes = 2 << 20;

std::vector<Proposal> propose(const Problem& problem) {
  if (!may_grow_into_layers(problem)) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Layers> layers = find_layers(problem, scratch);
  if (!layers) return {};
  const bool has_prologue = !scratch.view(layers->input);
  if (has_prologue && !find_prologue(scratch, *layers)) return {};
  return propose_tilings(problem, *layers, has_prologue);
}

/// For blocks that stream it.
Operand place_input(Emitter& emitter, const Layers& layers) {
  if (emitter.view(layers.input)) return emitter.dense(layers.input);
  return compute_apart(emitter, find_prologue(emitter, layers).value(), layers);
}

void print_config(Instantiation& text, const Layers& layers, const Tiling& t,
                  const SharedLayout& shared) {
  const int64_t bytes = layers.lines() * layers.depth * layers.format().bits / 8;
  std::vector<Constant> constants{{"kDepth", layers.depth},
                                  {"kRows", t.rows},
                                  {"kTiles", t.tiles},
                                  {"kWarps", t.warps},
                                  {"kStages", t.stages},
                                  {"kCluster", t.cluster},
                                  {"kReadsOnce", bytes >= kLargeBytes}};
  std::ranges::move(layers.format().constants(), std::back_inserter(constants));
  text.config(*atom_for(text.emitter().graph()[layers.input].type.dtype), constants, shared);
}

/// By product: what a Tap has of its matrix, before and after the line.
std::map<Value, std::pair<std::string, std::string>> pass_matrices(Instantiation& text,
                                                                   const Layers& layers) {
  std::map<Value, std::pair<std::string, std::string>> passed;
  for (const auto& [product, matrix] : layers.matrices) {
    passed[product] = {text.pointer("const u8", text.emitter().dense(matrix.stored)),
                       print_groups(text, fmt::format("Groups{}", product), matrix)};
  }
  return passed;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<Tiling>();
  const Layers layers = find_layers(problem, emitter).value();
  const DType dtype = emitter.graph()[layers.input].type.dtype;
  for (Value output : problem.region.graph.outputs) {
    if (emitter.graph()[output].op == Op::scatter) copy_base(output, backend(), problem, emitter);
  }

  Instantiation text(emitter);
  text.include("gemv/gemv.cuh");
  const SharedLayout shared = t.shared(layers.format(), layers.depth, dtype);
  print_config(text, layers, t, shared);
  const std::string source =
      t.team > 0 ? print_prologue(text, find_prologue(emitter, layers).value(), layers, t.threads(),
                                  t.team)
                 : text.pointer(fmt::format("const {}", dtype), place_input(emitter, layers));
  const auto matrices = pass_matrices(text, layers);

  const Expr row_tiles = ceil_div(layers.rows, t.rows);
  Expr blocks = 0;
  std::vector<std::pair<std::string, std::string>> calls;  // Each with the end of its blocks.
  for (const Member& member : layers.members) {
    std::vector arguments{print_stores(text, fmt::format("Member{}", calls.size()), member)};
    for (const Tap& tap : member.taps) {
      const auto& [weights, groups] = matrices.at(tap.product);
      arguments.push_back(
          fmt::format("gemv::Tap{{{}, {}, {}}}", weights, print_line(member, tap), groups));
    }
    const std::string call =
        fmt::format("gemv::run<Config, Input, {}, {}>(launch, {} - {}, {}, {}, {})", member.columns,
                    member.head > 0, kOwnTile, text.size(blocks), calls.empty(), source,
                    fmt::join(arguments, ", "));
    blocks = blocks + row_tiles * t.tiles_of(member);
    calls.emplace_back(call, text.size(blocks));
  }

  // The trigger on entry nearly always wins here, so it is the one that the planner starts with.
  const std::string trigger =
      text.trigger({{"trigger", (config.value("trigger", 0) + kOnEntry) % kTriggers}});
  const std::string launch =
      fmt::format("{}, {}, {}", text.size(layers.rows), text.size(row_tiles), trigger);
  const int resident = std::min(blocks_fitting(shared.bytes(), problem.target), 512 / t.threads());
  Writer& out = text.out();
  std::move(text).launch(
      blocks, {t.threads(), shared.bytes(), t.cluster, std::max(resident, 1)}, [&] {
        out.line("using Input = gemv::{};",
                 t.team > 0 ? "ComputedInput<Config, Prologue>" : "StreamedInput<Config>");
        out.line("const gemv::Launch<Index> launch{{{}}};", launch);
        for (const auto& [call, end] : calls)
          out.line("if ({} < {}) return {};", kOwnTile, end, call);
      });
}

}  // namespace
}  // namespace gemv

const Tactic kGemv{"gemv", gemv::propose, gemv::build, 1, kTriggers, gemv::may_grow_into_layers};

}  // namespace cupola::cuda
