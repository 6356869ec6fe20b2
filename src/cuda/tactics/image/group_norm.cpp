// Group and instance norms of channels-last images: kernels/image/group_norm.cuh.

#include "cuda/tactics/image/group_norm.h"

#include <algorithm>
#include <numeric>

#include "cuda/backend.h"
#include "cuda/jit/epilogue.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

using Tiling = GroupNormTiling;

/// With fewer, or fewer elements for each multiprocessor, a generated kernel is as fast.
constexpr int64_t kFewestPixels = 64, kFewestElementsEach = 1024;
constexpr size_t kMostProposals = 6;
constexpr int kMergingThreads = 1024;

/// A region that is a norm, or a run of two in which the first only makes the norm's input.
std::optional<GroupedNorm> find_norm(const Region& region, Emitter& emitter) {
  Values outputs = region.graph.outputs;
  const Value input = normed_value(region.graph).value();
  const bool stores_input = std::erase(outputs, input) > 0;
  std::optional<GroupedNorm> norm = find_grouped_norm(region.graph, outputs, emitter);
  if (norm && stores_input) norm->stored = input;
  return norm;
}

template <bool kIsRun>
std::vector<Proposal> propose(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  const std::optional<Value> input = normed_value(graph);
  if (!input || !problem.region.anchors().empty() ||
      (kIsRun && std::ranges::count(graph.outputs, *input) == 0)) {
    return {};
  }
  Emitter scratch(backend(), problem);
  const std::optional<GroupedNorm> norm = find_norm(problem.region, scratch);
  if (!norm || norm->pixels.evaluate(problem.usual) < kFewestPixels ||
      (norm->images * norm->pixels * norm->channels).evaluate(problem.usual) <
          kFewestElementsEach * problem.target.multiprocessors) {
    return {};
  }
  std::vector<Proposal> proposals;
  for (const Tiling& t : tilings_of(*norm, problem))
    proposals.push_back({t, estimate(*norm, t, problem)});
  std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
  proposals.resize(std::min(proposals.size(), kMostProposals));
  return proposals;
}

/// Prints what all the kernels on the image share. Returns the block, as an expression.
std::string print_block(Instantiation& text, const GroupedNorm& norm, const Tiling& t,
                        const Problem& problem, bool backwards) {
  text.include("image/group_norm.cuh");
  text.config(norm.dtype,
              {{"kThreads", t.threads},
               {"kWidth", norm.width},
               {"kChannels", norm.channels},
               {"kSlab", t.slab},
               {"kGroup", norm.group},
               {"kPiece", std::gcd(norm.group, norm.width)},
               {"kCluster", t.cluster},
               {"kInFlight", t.in_flight},
               {"kHeld", t.held},
               {"kHoldsAll", t.held > 0 && t.steps(norm, problem.target).range().max <= t.held},
               {"kStoresInput", norm.stored.has_value()},
               {"kBackwards", backwards},
               {"kVariesByPixel", norm.varies_by_pixel}},
              t.shared(norm));
  const std::string input =
      print_factor(text, "Input", lower_factor(text.emitter(), norm.input, norm.width));
  const std::vector sizes{text.size(norm.images), text.size(norm.pixels),
                          text.size(t.parts(norm, problem.target))};
  return fmt::format("group_norm::Block<Config, Input>({}, {}, {{{}}})", kOwnTile, input,
                     fmt::join(sizes, ", "));
}

void launch(Instantiation text, const GroupedNorm& norm, const Tiling& t, const Problem& problem,
            const std::string& statement) {
  const Footprint footprint{t.threads, t.shared(norm).bytes(), std::max(t.cluster, 1), t.resident};
  Writer& out = text.out();
  std::move(text).launch(t.slabs(norm) * t.parts(norm, problem.target), footprint,
                         [&] { out.line("{};", statement); });
}

/// It goes backwards, as the cache has the end of what the kernel before it wrote.
Measured measure(const GroupedNorm& norm, const Tiling& t, const Json& config,
                 const Problem& problem, Emitter& emitter) {
  const Expr parts = t.parts(norm, problem.target);
  const Operand moments = emitter.scratch(norm.groups() * parts * kMomentsBytes);
  Instantiation text(emitter);
  text.describe("group_norm", "moments");
  const std::string block = print_block(text, norm, t, problem, true);
  const std::vector arguments{text.pointer("GroupMoments", moments), text.trigger(config)};
  launch(std::move(text), norm, t, problem,
         fmt::format("{}.measure({})", block, fmt::join(arguments, ", ")));
  return {moments, parts};
}

Measured merge(const GroupedNorm& norm, const Measured& measured, Emitter& emitter) {
  const Operand totals = emitter.scratch(norm.groups() * kMomentsBytes);
  Instantiation text(emitter);
  text.include("image/group_norm.cuh");
  text.describe("group_norm", "merge");
  const std::vector arguments{text.pointer("const GroupMoments", measured.moments),
                              text.given(measured.parts), text.pointer("GroupMoments", totals)};
  Writer& out = text.out();
  std::move(text).launch(norm.groups(), {kMergingThreads, 0}, [&] {
    out.line("group_norm::merge<{}>({}, {});", kMergingThreads, kOwnTile,
             fmt::join(arguments, ", "));
  });
  return {totals, 1};
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const GroupedNorm norm = find_norm(problem.region, emitter).value();
  const auto t = config.get<Tiling>();
  std::optional<Measured> measured;
  if (t.cluster == 0) measured = measure(norm, t, config, problem, emitter);
  normalize(norm, t, measured, false, config, problem, emitter);
}

}  // namespace

void normalize(const GroupedNorm& norm, const Tiling& t, std::optional<Measured> measured,
               bool backwards, const Json& config, const Problem& problem, Emitter& emitter) {
  if (t.merges_apart) measured = merge(norm, measured.value(), emitter);
  Instantiation text(emitter);
  const std::string block = print_block(text, norm, t, problem, backwards);
  std::vector<std::string> arguments;
  if (measured) {
    arguments = {text.pointer("const GroupMoments", measured->moments), text.size(measured->parts)};
  }
  const Results results{norm.outputs, norm.images, 1, norm.pixels, norm.channels, {}, norm.normal};
  arguments.push_back(Epilogue::storing(emitter, results, norm.width).print(text, "Epilogue"));
  arguments.push_back(
      norm.stored ? text.pointer(format_as(norm.dtype), emitter.result(*norm.stored)) : "nullptr");
  arguments.push_back(literal_text(norm.epsilon, DType::f32));
  arguments.push_back(text.trigger(config));
  launch(std::move(text), norm, t, problem,
         fmt::format("{}.{}({})", block, measured ? "apply" : "run", fmt::join(arguments, ", ")));
  if (norm.may_overwrite) emitter.allow_in_place(norm.outputs[0], norm.input);
}

const Tactic kGroupNorm{"group_norm", propose<false>, build, 1, kTriggers};
const Tactic kGroupNormWithInput{"group_norm", propose<true>, build, 2, kTriggers};

}  // namespace cupola::cuda
