// A `resample` that treats each axis alone, as the kernel of image/separable.cuh.

#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/image/resampling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr size_t kMostProposals = 16;

/// A config of kernels/image/separable.cuh, which says what the fields mean.
struct Separable {
  static constexpr int kThreads = 256, kMostRun = 8;

  int lines, each, share;
  int width;  ///< Of a run of the result.

  /// Room for the longest line and its zero, in whole runs.
  static int pitch(const Resampling& resampling) {
    const int64_t longest =
        std::min<int64_t>(resampling.work.input.sizes()[kX].range().max, 1 << 20);
    return static_cast<int>(tiles_over(longest + 1, 4) * 4);
  }
  [[nodiscard]] SharedLayout shared(const Resampling& resampling) const {
    const DType sum = compute_type(resampling.node.type.dtype);
    return {{{"lines", SharedType::of(sum), lines, pitch(resampling)}}};
  }
  [[nodiscard]] Expr blocks(const Shape& result) const {
    const Expr count = result[kImage] * result[kChannel] * result[kZ] * result[kY];
    return ceil_div(count, lines) * min(result[kX], 1);
  }
  [[nodiscard]] double microseconds(const Problem& problem, const Resampling& resampling) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Separable, lines, each, share, width)

double Separable::microseconds(const Problem& problem, const Resampling& resampling) const {
  constexpr double kStartOfLine = 20, kAccess = ThreadCounts::kAccess;
  const auto& [anchor, input, output] = resampling.work;
  const Ints from = evaluate(input.sizes(), problem.usual);
  const Ints to = evaluate(output.sizes(), problem.usual);
  const Ints taps = evaluate(resampling.taps, problem.usual);
  const double blended = taps[0] * taps[1], along = taps[2];
  const int run = input.widest(kX, kMostRun);
  const int64_t team = tiles_over(std::max<int64_t>(from[kX], 1), each * run);
  // How often the threads go through each phase, on average and at most.
  const double blends = 1. * lines * team / kThreads;
  const double finishes = 1. * lines / share * to[kX] / width / kThreads;

  const ThreadTile neighbours;
  const double lines_read =
      std::max(32. / team, neighbours.pieces(input, problem.usual, run, 0, 128));
  const double conflicts = std::clamp(1. * width * from[kX] / std::max<int64_t>(to[kX], 1), 1., 4.);
  const double sectors = neighbours.pieces(output, problem.usual, width, 0, 32);
  const ThreadCounts counts{
      .instructions =
          20 +
          blends * (kStartOfLine + blended * (Resampling::kLookUp + each * (kAccess + 2 * run))) +
          finishes * (along * (Resampling::kLookUp + width * (4 + 2 * share)) +
                      share * (kStartOfLine + kAccess + width)),
      .wavefronts = blends * (blended * (2 + each * lines_read) + each * run) +
                    finishes * (along * width * (2 + share * conflicts) + share * sectors),
      .trips = std::ceil(blends) * (1 + std::ceil(blended * each / 16)) +
               std::ceil(finishes) * std::ceil(along / 8)};
  const int resident = std::min(4, blocks_fitting(shared(resampling).bytes(), problem.target));
  return estimate(problem, counts, blocks(output.sizes()).evaluate(problem.usual) * kThreads,
                  resident * kThreads);
}

template <bool kIsRun>
std::vector<Proposal> propose(const Problem& problem) {
  constexpr int64_t kMostInterleaved = 4;  // With more channels, a line uses little of each sector.
  if (!problem.region.anchor(Op::resample)) return {};
  const Emitter scratch(backend(), problem);
  const std::optional<Resampling> resampling = Resampling::of(problem, scratch);
  if (!resampling || resampling->work.output.is_viewed() != kIsRun) return {};
  const auto& [anchor, input, output] = resampling->work;
  const int64_t interleaved = input.is_channels_last() ? input.sizes()[kChannel].range().max : 1;
  if (!resampling->is_separable || interleaved > kMostInterleaved) return {};

  std::vector<Proposal> proposals;
  for (int lines : {1, 2, 4, 8, 16, 32, 64}) {
    for (int each : {1, 2, 3, 4, 5}) {
      for (int share : {1, 4, 8}) {
        for (int width = output.widest(kX, Separable::kMostRun); width >= 1; width /= 2) {
          const Separable config{lines, each, share, width};
          if (share <= lines && share * width <= 32 && each * input.widest(kX, 8) <= 16 &&
              config.shared(*resampling).bytes() <= half_of_shared(problem.target)) {
            proposals.push_back({config, config.microseconds(problem, *resampling)});
          }
        }
      }
    }
  }
  return likeliest(std::move(proposals), kMostProposals);
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  constexpr int64_t kMostUnrolled = 16;
  const auto t = config.get<Separable>();
  const Resampling resampling = Resampling::of(problem, emitter).value();
  const auto& [anchor, input, output] = resampling.work;
  const auto unrolled = [&](int axis, int64_t most) {
    const Expr taps = resampling.taps[axis - kZ];
    return balanced(taps, static_cast<int>(taps.is_constant() ? most : std::min<int64_t>(most, 4)));
  };
  const int down = unrolled(kY, kMostUnrolled / t.each);

  Instantiation text(emitter);
  text.include("image/separable.cuh");
  const SharedLayout shared = t.shared(resampling);
  text.config(resampling.node.type.dtype,
              {{"kThreads", Separable::kThreads},
               {"kLines", t.lines},
               {"kPitch", Separable::pitch(resampling)},
               {"kEach", t.each},
               {"kShare", t.share},
               {"kDeepUnrolled", unrolled(kZ, kMostUnrolled / t.each / down)},
               {"kDownUnrolled", down},
               {"kAlongUnrolled", unrolled(kX, kMostUnrolled / t.width)}},
              shared);
  const std::vector<std::string> arguments{
      resampling.print_sizes(text),
      input.print(text, "Input", kX, input.widest(kX, Separable::kMostRun)),
      resampling.print_axes(text, t.width), output.print(text, "Output", kX, t.width)};
  Writer& out = text.out();
  std::move(text).launch(
      t.blocks(output.sizes()),
      {.threads = Separable::kThreads,
       .shared_bytes = shared.bytes(),
       .resident = 3,
       .prefers_cache = is_long(problem)},
      [&] { out.line("resample::separable<Config>({});", fmt::join(arguments, ", ")); });
}

}  // namespace

const Tactic kSeparable{"separable", propose<false>, build};
const Tactic kViewedSeparable{"separable", propose<true>, build, 2};

}  // namespace cupola::cuda
