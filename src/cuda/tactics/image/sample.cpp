// A `resample` with few taps at any positions, as the kernel of image/resample.cuh.

#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/image/resampling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr size_t kMostProposals = 16;

struct Sampling {
  ThreadTile tile;
  bool transposes;  ///< Whether a kernel before it puts the input's channels last.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sampling, tile, transposes)

void transpose_input(Resampling& resampling, Emitter& emitter) {
  const Value image = resampling.node.operands[0];
  emitter.dense(image);
  resampling.work.input = PixelAccess::reading(emitter, image);
}

void add_samplings(const Problem& problem, const Resampling& resampling, bool transposes,
                   std::vector<Proposal>& proposals) {
  constexpr int kMostLoads = 64, kResident = 1024, kLineBytes = 128;
  constexpr double kComputedLookUp = 30;
  const auto& [anchor, input, output] = resampling.work;
  const Ints taps = evaluate(resampling.taps);
  const double pixels = element_count(resampling.taps).value();
  // Points that come from data are taken to be scattered.
  const int apart = resampling.is_separable ? 1 : 16;
  const double look_up = resampling.is_separable ? Resampling::kLookUp : kComputedLookUp;
  for (int channels : channel_counts(output.sizes()[kChannel], 16)) {
    const double loads = pixels * channels / input.widest(kChannel, channels);
    if (channels > 1 && loads > kMostLoads) continue;
    for (int team : teams_for(resampling.work, channels, problem.usual)) {
      const ThreadTile tile{.channels = channels, .team = team};
      ThreadCounts counts{40 + look_up * (taps[0] + taps[1] + taps[2]) +
                              ThreadCounts::kAccess * loads + pixels * (4 + 2 * channels),
                          loads * tile.pieces(input, problem.usual, apart, channels, kLineBytes),
                          2 + loads / 32};
      counts.store(tile, output, problem.usual);
      const int64_t threads = tile.threads(output.sizes()).evaluate(problem.usual);
      proposals.push_back({Sampling{tile, transposes},
                           estimate(problem, counts, threads, kResident) +
                               (transposes ? kLaunchMicroseconds + roofline(problem) : 0)});
    }
  }
}

template <bool kIsRun>
std::vector<Proposal> propose(const Problem& problem) {
  constexpr int64_t kMostPixels = 64;
  if (!problem.region.anchor(Op::resample)) return {};
  Emitter scratch(backend(), problem);
  std::optional<Resampling> resampling = Resampling::of(problem, scratch);
  if (!resampling || resampling->work.output.is_viewed() != kIsRun) return {};
  const Expr pixels = element_count(resampling->taps);
  if (!pixels.is_constant() || pixels.value() > kMostPixels) return {};

  std::vector<Proposal> direct, transposing;
  add_samplings(problem, *resampling, false, direct);
  const PixelAccess& input = resampling->work.input;
  if (!input.is_channels_last() && input.sizes()[kChannel].evaluate(problem.usual) >= 4) {
    transpose_input(*resampling, scratch);
    add_samplings(problem, *resampling, true, transposing);
  }
  // Estimates cannot tell how far apart points will be, so both ways get their turns.
  direct = likeliest(std::move(direct), transposing.empty() ? kMostProposals : 4);
  std::ranges::move(likeliest(std::move(transposing), 8), std::back_inserter(direct));
  return direct;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto [tile, transposes] = config.get<Sampling>();
  Resampling resampling = Resampling::of(problem, emitter).value();
  if (transposes) transpose_input(resampling, emitter);
  const auto& [anchor, input, output] = resampling.work;
  const Shape& taps = resampling.taps;

  Instantiation text(emitter);
  text.include("image/resample.cuh");
  std::vector<Constant> constants = tile.constants();
  constants.insert(constants.end(),
                   {{"kDeepTaps", taps[0]}, {"kDownTaps", taps[1]}, {"kAlongTaps", taps[2]}});
  text.config(resampling.node.type.dtype, constants, {});
  const std::vector<std::string> arguments{
      resampling.print_sizes(text),
      input.print(text, "Input", kChannel, input.widest(kChannel, tile.channels)),
      resampling.print_axes(text, 1), tile.print_output(text, "Output", output)};
  launch_tiles(std::move(text), tile, output, 4, is_long(problem),
               fmt::format("resample::sample<Config>({});", fmt::join(arguments, ", ")));
}

}  // namespace

const Tactic kSample{"sample", propose<false>, build};
const Tactic kViewedSample{"sample", propose<true>, build, 2};

}  // namespace cupola::cuda
