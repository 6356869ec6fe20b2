// A recurrence as the kernel of recurrent/resident.cuh.

#include "cuda/tactics/recurrent/tiling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kMarkingThreads = 256;

constexpr std::string_view kMarking = R"(#include "recurrent/exchange.cuh"

extern "C" __global__ void kernel(void* result, i64 chunks) {
  recurrent::mark_unwritten(result, chunks);
}
)";

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<RecurrentLayer> layer = RecurrentLayer::of(problem);
  return layer ? recurrent_tilings(*layer, problem) : std::vector<Proposal>();
}

void mark_unwritten(const RecurrentLayer& layer, const Operand& result, Emitter& emitter) {
  const Expr chunks = layer.steps * layer.batch * layer.directions *
                      (layer.pitch * size_of(layer.dtype) / kAlignment);
  emitter.add(to_step({.source = std::string(kMarking),
                       .operands = {result},
                       .sizes = {chunks},
                       .grid = {ceil_div(chunks, kMarkingThreads), 1, 1},
                       .threads = kMarkingThreads},
                      emitter.sources()));
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const RecurrentLayer layer = RecurrentLayer::of(problem).value();
  const auto t = config.get<RecurrentTiling>();
  const RecurrentBlock block(layer, t, problem.target);
  const RecurrentOperands o(layer, emitter, Emitter::User::kernel);
  if (t.through_memory) mark_unwritten(layer, o.result, emitter);

  Instantiation text(emitter);
  text.include("recurrent/resident.cuh");
  std::vector<Constant> constants = layer.constants();
  constants.insert(constants.end(), {{"kTeam", block.team},
                                     {"kUnits", t.units},
                                     {"kBatch", t.batch},
                                     {"kAtOnce", block.at_once},
                                     {"kThreads", block.footprint.threads},
                                     {"kAlong", t.along},
                                     {"kTiles", block.tiles},
                                     {"kSpans", block.spans},
                                     {"kHeld", block.held},
                                     {"kStashed", block.stashed},
                                     {"kInFlight", block.in_flight},
                                     {"kUsesTensorCores", block.atom != nullptr}});
  if (block.atom) {
    text.config(*block.atom, constants, block.shared);
  } else {
    text.config(layer.dtype, constants, block.shared);
  }

  std::vector<std::string> members;
  for (const Operand& operand : {o.given, o.weights, o.bias, o.initial, o.result}) {
    members.push_back(text.pointer(format_as(layer.dtype), operand));
  }
  for (Expr size : o.sizes) members.push_back(text.size(size));
  Expr blocks = ceil_div(layer.batch, t.batch) * layer.directions * block.team;
  if (t.through_memory) blocks = text.persist({blocks, block.team}, problem.target);
  const char* exchange = t.through_memory ? "ThroughMemory"
                         : block.team > 1 ? "WithinCluster"
                                          : "WithinBlock";
  Writer& out = text.out();
  std::move(text).launch(blocks, block.footprint, [&] {
    out.line("recurrent::run_resident<Config, recurrent::{}<Config>>({{{}}});", exchange,
             fmt::join(members, ", "));
  });
}

}  // namespace

const Tactic kRecurrent{"recurrent", propose, build};

}  // namespace cupola::cuda
