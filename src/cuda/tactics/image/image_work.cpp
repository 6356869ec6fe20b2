#include "cuda/tactics/image/image_work.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

std::optional<ImageWork> ImageWork::of(const Emitter& emitter, Value anchor,
                                       const Values& outputs) {
  const Graph& graph = emitter.graph();
  const Value image = graph[anchor].operands[0];
  if (!is_float(graph[image].type.dtype) || graph[image].type.rank() > kChannel + 1 ||
      std::ranges::count(graph.nodes, Op::reduce, &Node::op) > 0) {
    return std::nullopt;
  }
  std::optional<PixelAccess> output = PixelAccess::writing(emitter, outputs, anchor);
  if (!output) return std::nullopt;
  return ImageWork{anchor, PixelAccess::reading(emitter, image), *std::move(output)};
}

Expr ThreadTile::threads(const Shape& result) const {
  return result[kImage] * result[kZ] * ceil_div(result[kY], rows * row_step) * row_step *
         ceil_div(result[kX], columns * column_step) * column_step *
         ceil_div(result[kChannel], channels * team) * team;
}

std::vector<Constant> ThreadTile::constants() const {
  return {{"kRows", rows}, {"kColumns", columns},  {"kChannels", channels},
          {"kTeam", team}, {"kRowStep", row_step}, {"kColumnStep", column_step}};
}

ThreadTile::Runs ThreadTile::runs(const PixelAccess& access, int along, int across) {
  return access.is_channels_last() ? Runs{kChannel, access.widest(kChannel, across)}
                                   : Runs{kX, access.widest(kX, along)};
}

ThreadTile::Runs ThreadTile::stores(const PixelAccess& output) const {
  return runs(output, column_step == 1 ? columns : 1, channels);
}

std::string ThreadTile::print_output(Instantiation& text, std::string_view name,
                                     const PixelAccess& output) const {
  const auto [axis, width] = stores(output);
  return output.print(text, name, axis, width);
}

double ThreadTile::pieces(const PixelAccess& access, const Bindings& sizes, int along, int across,
                          int bytes) const {
  const Ints shape = evaluate(access.sizes(), sizes);
  const auto touched = [&](double threads, int64_t apart) {
    const double share = static_cast<double>(apart * access.element_bytes()) / bytes;
    return std::clamp(threads * share, 1., threads);
  };
  const bool is_last = access.is_channels_last();
  const double members = std::min(team, 32);
  return touched(members, across * (is_last ? 1 : shape[kZ] * shape[kY] * shape[kX])) *
         touched(32 / members, along * (is_last ? shape[kChannel] : 1));
}

void launch_tiles(Instantiation text, const ThreadTile& tile, const PixelAccess& output,
                  int resident, bool prefers_cache, const std::string& call) {
  const Expr threads = tile.threads(output.sizes());
  text.size(threads);  // The kernel's Index must be able to number them.
  Writer& out = text.out();
  std::move(text).launch(ceil_div(threads, ThreadTile::kThreads),
                         {.threads = ThreadTile::kThreads,
                          .shared_bytes = 0,
                          .resident = resident,
                          .prefers_cache = prefers_cache},
                         [&] { out.line("{}", call); });
}

std::vector<int> channel_counts(Expr channels, int most) {
  std::vector<int> counts;
  for (int count = 1; count <= most; ++count) {
    if (is_multiple(channels, count)) counts.push_back(count);
  }
  return counts;
}

std::vector<int> teams_for(const ImageWork& work, int channels, const Bindings& usual) {
  const int64_t tiles =
      std::max<int64_t>(work.output.sizes()[kChannel].evaluate(usual) / channels, 1);
  const bool reads_last = work.input.is_channels_last();
  const bool writes_last = work.output.is_channels_last();
  std::set<int> teams;
  if (!reads_last || !writes_last) teams.insert(1);
  if (reads_last != writes_last) teams.insert(balanced(tiles, 4));
  if (reads_last || writes_last) teams.insert({balanced(tiles, 8), balanced(tiles, 32)});
  return {teams.begin(), teams.end()};
}

void ThreadCounts::store(const ThreadTile& tile, const PixelAccess& output, const Bindings& sizes) {
  constexpr int kSectorBytes = 32;  // Stores go through to the L2 cache, a sector at a time.
  const double stores = static_cast<double>(tile.elements()) / tile.stores(output).width;
  const int apart = tile.column_step == 1 ? tile.columns : 1;
  instructions += kAccess * stores + 2 * tile.elements();
  wavefronts += stores * tile.pieces(output, sizes, apart, tile.channels, kSectorBytes);
}

double estimate(const Problem& problem, const ThreadCounts& counts, int64_t threads, int resident) {
  constexpr double kTripCycles = 500, kSchedulers = 4;
  const double each = static_cast<double>(threads) / problem.target.multiprocessors;
  const double megahertz = hardware_of(problem.target).rates.megahertz;
  const double waves = std::max(1., each / resident);
  // A smooth maximum, as no kernel hides all of one bound behind another.
  double cubes = std::pow(roofline(problem), 3);
  for (double cycles :
       {each / 32 * counts.instructions / kSchedulers, each / 32 * counts.wavefronts,
        waves * (counts.trips * kTripCycles + 2 * counts.instructions)}) {
    cubes += std::pow(cycles / megahertz, 3);
  }
  return kLaunchMicroseconds + 1.1 * std::cbrt(cubes);
}

bool is_long(const Problem& problem) { return roofline(problem) > kLaunchMicroseconds; }

std::vector<Proposal> likeliest(std::vector<Proposal> proposals, size_t most) {
  std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
  proposals.resize(std::min(proposals.size(), most));
  return proposals;
}

}  // namespace cupola::cuda
