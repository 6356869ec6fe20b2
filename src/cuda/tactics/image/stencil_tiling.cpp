#include "cuda/tactics/image/stencil_tiling.h"

#include <algorithm>
#include <set>

namespace cupola::cuda {
namespace {

constexpr int kMostSums = 64, kMostRegisters = 200;
/// In a kernel's code, which bounds the time that it takes to compile.
constexpr double kMostInstructions = 2400;
constexpr size_t kMostProposals = 32;

/// What follows from a tiling.
class Shapes {
 public:
  Shapes(const Stencil& stencil, const StencilTiling& t)
      : stencil_(stencil),
        t_(t),
        down_(stencil.windows[1]),
        along_(stencil.windows[2]),
        held_(t.groups(stencil) * t.inputs),
        lines_((t.tile.rows - 1) * std::min(down_.stride, down_.taps) + down_.taps),
        slots_((t.tile.columns - 1) * along_.stride + stencil.taps_at_once()),
        multiplies_(stencil.multiplies()),
        combining_(stencil.kind == "argmax" ? 10
                   : stencil.kind == "max"  ? 2
                                            : 1) {
    const auto [axis, width] = t.loads(stencil);
    const int skew = (width - along_.padding % width) % width;
    const int used = std::min(slots_, t.tile.columns * stencil.taps_at_once());
    loads_ = axis == kChannel ? held_ / width * used
                              : held_ * std::min<int64_t>(used, tiles_over(skew + slots_, width));
    weights_ = multiplies_ ? stencil.taps_at_once() * t.inputs * t.tile.channels : 0;
  }

  [[nodiscard]] int registers() const {
    constexpr int kForAddresses = 24;
    const int kept = t_.unrolls ? std::min(t_.tile.rows - 1, down_.taps) * weights_ : 0;
    const int words = static_cast<int>(size_of(compute_type(stencil_.dtype))) / 4 +
                      (stencil_.kind == "argmax" ? 1 : 0);
    return words * (t_.tile.elements() + held_ * slots_ + kept) + kForAddresses;
  }

  [[nodiscard]] double code_size() const {
    return t_.unrolls ? pass() : line() + t_.tile.rows * row();
  }

  [[nodiscard]] ThreadCounts counts(const Bindings& usual) const {
    constexpr double kStart = 60, kCachedWeightBytes = 64 << 10;
    constexpr int kLineBytes = 128;
    const auto& [anchor, input, output] = stencil_.work.value();
    const ThreadTile& tile = t_.tile;
    const double passes = 1. * stencil_.windows[0].taps * stencil_.group_inputs / t_.inputs *
                          along_.taps / stencil_.taps_at_once();
    const int apart = (tile.column_step == 1 ? tile.columns : 1) * along_.stride;
    const int channels =
        std::max(1, tile.channels * stencil_.group_inputs / stencil_.group_outputs);
    // Four weights take two cycles if the warp shares them, and twice that if they come from afar.
    const bool are_cached = passes * down_.taps * weights_ * tile.team * 4 < kCachedWeightBytes;
    const double piece = std::max(2., tile.team / 8.) * (are_cached ? 1 : 2);
    ThreadCounts counts{
        .instructions = kStart + passes * pass(),
        .wavefronts =
            passes * (lines_ * loads_ * tile.pieces(input, usual, apart, channels, kLineBytes) +
                      weight_loads() * piece),
        .trips = passes * (t_.unrolls ? 1 + lines_ * loads_ / 32 : lines_ / 2.)};
    counts.store(tile, output, usual);
    if (stencil_.maxima) counts.store(tile, *stencil_.maxima, usual);
    return counts;
  }

 private:
  /// The instructions that read one line and, for a pool, slide along it.
  [[nodiscard]] double line() const {
    const int taps = stencil_.taps_at_once(), columns = t_.tile.columns;
    const int sliding = slots_ - taps < taps ? slots_ + columns - 2 : columns * (taps - 1);
    const int widening = stencil_.work->input.element_bytes() < 4 ? 1 : 0;
    const int filling = combining_ > 1 ? 2 : 0;
    return ThreadCounts::kAccess * loads_ + held_ * slots_ * (widening + filling) +
           (multiplies_ ? 0 : combining_ * held_ * sliding) +
           (t_.unrolls ? 0 : 10 + 2 * t_.tile.rows);
  }
  /// Those that apply it to one row.
  [[nodiscard]] double row() const {
    return t_.tile.columns * (multiplies_ ? weights_ : combining_ * t_.tile.channels);
  }
  [[nodiscard]] double weight_loads() const {
    return down_.taps * (t_.unrolls ? 1 : t_.tile.rows) * tiles_over(weights_, 4);
  }
  [[nodiscard]] double pass() const {
    return lines_ * line() + t_.tile.rows * down_.taps * row() + weight_loads();
  }

  const Stencil& stencil_;
  const StencilTiling& t_;
  const Window &down_, &along_;
  int held_, lines_, slots_;
  bool multiplies_;
  int combining_;  ///< The cost of one step of a pool. Comparisons run at half the rate of sums.
  double loads_;   ///< For one line.
  int weights_;    ///< The same.
};

/// The tiles of one channel. Lengths such as 7 suit axes that they cover with less to spare.
std::vector<ThreadTile> pixel_tiles(const Stencil& stencil, const Bindings& usual) {
  const Ints sizes = evaluate(stencil.work->output.sizes(), usual);
  const auto lengths = [&](Axis axis, std::initializer_list<int> longest) {
    const int64_t size =
        tiles_over(std::max<int64_t>(sizes[axis], 1), stencil.windows[axis - kZ].dilation);
    std::set<int> found;
    for (int length : longest) {
      found.insert(balanced(size, length));
      if (axis == kX && length <= size) found.insert(length);
    }
    return found;
  };
  std::vector<ThreadTile> tiles;
  for (int rows : lengths(kY, {1, 2, 4, 8})) {
    for (int columns : lengths(kX, {1, 2, 4, 8, 16})) {
      tiles.push_back({.rows = rows,
                       .columns = columns,
                       .row_step = rows > 1 ? stencil.windows[1].dilation : 1,
                       .column_step = columns > 1 ? stencil.windows[2].dilation : 1});
    }
  }
  return tiles;
}

/// The ways to give a thread its channels: whole groups, or a part of one.
std::vector<StencilTiling> channel_tilings(const Stencil& stencil, const Bindings& usual) {
  const auto& [anchor, input, output] = stencil.work.value();
  const int inputs = stencil.group_inputs, outputs = stencil.group_outputs;
  const bool is_planar = !input.is_channels_last() && !output.is_channels_last();
  std::vector<StencilTiling> found;
  for (int channels : channel_counts(output.sizes()[kChannel], 8)) {
    const bool is_in_group = outputs % channels == 0;
    if (!is_in_group && (channels % outputs != 0 || is_planar)) continue;
    std::set<int> steps{is_in_group ? 1 : inputs};
    if (is_in_group) steps.insert({input.widest(kChannel, inputs), inputs <= 4 ? inputs : 1});
    for (int team : teams_for(*stencil.work, channels, usual)) {
      for (int step : steps) found.push_back({{.channels = channels, .team = team}, step});
    }
  }
  return found;
}

}  // namespace

ThreadTile::Runs StencilTiling::loads(const Stencil& stencil) const {
  const Window& along = stencil.windows[2];
  return ThreadTile::runs(stencil.work->input,
                          along.dilation == 1 ? tile.columns * along.stride : 1,
                          groups(stencil) * inputs);
}

std::vector<Proposal> propose_tilings(const Stencil& stencil, const Problem& problem) {
  std::vector<std::pair<double, StencilTiling>> found;
  const auto consider = [&](StencilTiling t) {
    const Shapes shapes(stencil, t);
    if (shapes.registers() > kMostRegisters || shapes.code_size() > kMostInstructions) return false;
    // Each of a multiprocessor's schedulers has 512 registers for a lane, and a warp of each block.
    t.resident = std::clamp(512 / (shapes.registers() + 24), 2, 6);
    const int64_t threads = t.tile.threads(stencil.work->output.sizes()).evaluate(problem.usual);
    found.emplace_back(
        estimate(problem, shapes.counts(problem.usual), threads, t.resident * ThreadTile::kThreads),
        t);
    return true;
  };
  const std::vector<ThreadTile> tiles = pixel_tiles(stencil, problem.usual);
  for (const StencilTiling& across : channel_tilings(stencil, problem.usual)) {
    for (ThreadTile tile : tiles) {
      tile.channels = across.tile.channels, tile.team = across.tile.team;
      if (tile.elements() > kMostSums) continue;
      if (!consider({tile, across.inputs, true})) consider({tile, across.inputs, false});
    }
  }
  std::vector<Proposal> proposals;
  for (const auto& [microseconds, tiling] : found) proposals.push_back({tiling, microseconds});
  return likeliest(std::move(proposals), kMostProposals);
}

}  // namespace cupola::cuda
