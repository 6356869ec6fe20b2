// The positions of a mask's true elements. They are counted in each tile, the counts are summed,
// and the kernel of generic/compact.cuh then knows where a tile's go. The mask is never stored.

#include "cuda/jit/parts.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/generic/scan.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 256, kTile = 16 * kThreads;

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::compact)) return {};
  return {{Json::object(), 3 * kLaunchMicroseconds + roofline(problem)}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Graph& graph = problem.region.graph;
  const Value anchor = problem.region.anchors()[0], mask = graph[anchor].operands[0];
  store_if_transposed(mask, emitter);
  const Expr length = b.shape(mask)[0], tiles = max(ceil_div(length, kTile), 1);
  const Value padded = b.pad(mask, {tiles * kTile});
  int width = 8;
  while (!is_multiple(length, width)) width /= 2;

  Instantiation text(emitter);
  text.include("generic/compact.cuh");
  text.config(DType::boolean, {{"kThreads", kThreads}, {"kTile", kTile}, {"kWidth", width}}, {});
  std::string running = "nullptr";
  if (tiles != 1) {
    const Value ones = b.reshape(b.cast(padded, DType::i32), {1, tiles, kTile, 1});
    running =
        text.pointer("const i64", running_totals(ones, Op::add, DType::i64, problem, emitter));
  }
  const Part part = lower_factor(emitter, b.reshape(padded, {1, 1, tiles * kTile}), width);
  const std::string computed = print_factor(text, "Mask", part, {.may_copy = false});
  const std::string result = text.pointer("i64", emitter.result(anchor));
  text.admit(tiles * kTile);
  Writer& out = text.out();
  std::move(text).launch(tiles, {.threads = kThreads, .shared_bytes = 0}, [&] {
    out.line("compact<Config>({}, {}, {});", computed, running, result);
  });
}

}  // namespace

const Tactic kCompact{"compact", propose, build};

}  // namespace cupola::cuda
