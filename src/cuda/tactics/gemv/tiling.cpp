#include "cuda/tactics/gemv/tiling.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/gemv/prologue.h"

namespace cupola::cuda::gemv {
namespace {

/// The most results that a thread keeps operands for.
constexpr int kMostRounds = 8;

/// A block takes all the rows if it can, as each further tile of them reads the weights again. But
/// room for more than 16 would slow the usual call, unless that has them.
int rows_of_a_block(const Problem& problem, const Layers& layers) {
  const int64_t wanted = layers.rows.evaluate(problem.usual) > 16 ? kMostRows : 16;
  return static_cast<int>(std::min(layers.rows.range().max, wanted));
}

/// Sets the cluster. False if none would have a whole head, and the blocks of only one member.
bool divide_heads(Tiling& t, const Layers& layers, const Target& target) {
  if (layers.head() == 0) return true;
  t.cluster = static_cast<int>(layers.head() / t.lines());
  const auto fills_clusters = [&](const Member& member) {
    return t.tiles_of(member) % t.cluster == 0;
  };
  return 0 < t.cluster && t.cluster <= hardware_of(target).has.largest_cluster &&
         std::ranges::all_of(layers.members, fills_clusters);
}

/// The weights' way from memory, unless something else takes longer. Its figures are an H100's.
double estimate(const Problem& problem, const Layers& layers, const Tiling& t, int shared_bytes,
                bool has_prologue) {
  // Over a multiprocessor's share of the bandwidth: its own way to the L2 cache, and that cache's.
  constexpr double kLoneSpeedup = 3.3, kCacheSpeedup = 1.8;
  // In microseconds: a trip to memory, a warp's widening of a tile's piece, a turn of a block's
  // teams at the rows, a kernel for those, and a cluster's meeting.
  constexpr double kLatency = 1.5, kWidening = 0.2, kTurn = 0.5, kApart = 1.2, kMeeting = 0.4;
  // The other templates' estimates are for weights in the L2 cache, and this one must compare.
  constexpr double kLikeOthers = 0.4, kStart = 1.65;
  const Target& target = problem.target;
  const double rate = hardware_of(target).rates.bytes_a_microsecond;
  const int64_t rows = layers.rows.evaluate(problem.usual);
  int64_t blocks = 0;
  for (const Member& member : layers.members) blocks += t.tiles_of(member);
  const auto queued = static_cast<double>(tiles_over(blocks, target.multiprocessors));
  const double mean = static_cast<double>(blocks) / target.multiprocessors;

  const int64_t line_bytes = layers.depth * layers.format().bits / 8;
  const auto weights = static_cast<double>(t.lines() * line_bytes);
  const double fetched = weights + static_cast<double>(2 * rows * layers.depth);
  const double waves = std::max(queued / blocks_fitting(shared_bytes, target), 1.);
  const double steps = static_cast<double>(line_bytes) / (t.warps * kPieceBytes);
  double serial = waves * steps / t.stages * kLatency;
  // Each later wave of blocks waits for its scales too.
  if (layers.format().is_narrow())
    serial += waves * (steps * t.tiles * kWidening + kLatency) - kLatency;
  const std::array bounds{mean * weights / rate, queued * fetched / (kLoneSpeedup * rate),
                          mean * fetched / (kCacheSpeedup * rate), serial};
  double powers = 0;
  for (double bound : bounds) powers += std::pow(bound, 6);
  // A smooth maximum. The last blocks leave the memory part idle, and large ones keep the next
  // kernel from fetching meanwhile.
  const double stream = (std::pow(powers, 1. / 6) + 0.1 * fetched / (kLoneSpeedup * rate)) *
                        (1 + 0.05 * shared_bytes / target.shared_bytes);

  // Blocks that share a multiprocessor hide one turn of each other's, but no more.
  const auto turns = static_cast<double>(tiles_over(rows * t.team, t.threads()));
  const double prologue = t.team > 0     ? kTurn * (1 + queued * (turns - 1))
                          : has_prologue ? kApart
                                         : 0;
  return kLikeOthers * (kStart + stream + prologue + (t.cluster > 1 ? kMeeting : 0));
}

}  // namespace

int64_t Tiling::tiles_of(const Member& member) const { return tiles_over(member.lines(), lines()); }

SharedLayout Tiling::shared(const Format& format, int64_t depth, DType element) const {
  using Type = SharedType;
  const int padding = 8 * 16 / format.bits;  // In elements.
  const int streamed = team == 0 ? rows * (format.piece() + padding) * 2 : 0;
  const int sums = rows * (lines() + 4) * 4;
  const auto stage = static_cast<int>(
      tiles_over(std::max<int64_t>(lines() * kPieceBytes + streamed, tiles_over(sums, stages)),
                 kPieceBytes) *
      kPieceBytes);
  const auto whole = static_cast<int>(tiles_over(depth, format.piece()) * format.piece());
  // With an odd pitch, the lines of a fragment cover the banks.
  const int groups = static_cast<int>(depth / format.group) | 1;
  return {{{"rings", Type::of(DType::u8), warps, stages, stage},
           {"input", Type::of(element), team > 0 ? rows : 0, whole + padding},
           {"scales", Type::of(DType::f32), format.is_narrow() ? lines() : 0, groups},
           {"zeros", Type::of(element), format.has_zeros ? lines() : 0, groups},
           {"offsets", Type::of(DType::f32), format.has_offsets ? lines() : 0, groups},
           {"squares", Type::of(DType::f32), rows, cluster}}};
}

std::vector<Proposal> propose_tilings(const Problem& problem, const Layers& layers,
                                      bool has_prologue) {
  const Format& format = layers.format();
  const DType element = problem.region.graph[layers.input].type.dtype;
  const int64_t pieces = tiles_over(layers.depth, format.piece());
  const int64_t usual_rows = layers.rows.evaluate(problem.usual);
  std::vector<Proposal> proposals;
  const auto add = [&](Tiling t) {
    const auto steps = static_cast<int>(tiles_over(pieces, t.warps));
    for (int kibibytes : {32, 64, 96}) {
      const int stages = std::min((kibibytes << 10) / (t.warps * t.lines() * kPieceBytes), steps);
      if (stages < std::min(2, steps) || std::exchange(t.stages, stages) == stages) continue;
      const int bytes = t.shared(format, layers.depth, element).bytes();
      // A norm's reductions have some shared memory of their own.
      if (bytes + 8 * t.threads() > problem.target.shared_bytes) continue;
      proposals.push_back({t, estimate(problem, layers, t, bytes, has_prologue)});
    }
  };
  for (int tiles : {1, 2, 4}) {
    for (int warps : {4, 8, 16}) {
      Tiling t{rows_of_a_block(problem, layers), tiles, warps, 0};
      if ((warps > 4 && warps > pieces) || t.rows * t.lines() > kMostRounds * t.threads()) continue;
      if (!divide_heads(t, layers, problem.target)) continue;
      add(t);
      t.team = has_prologue ? team_for(t.threads(), usual_rows, layers.depth) : 0;
      if (t.team > 0) add(t);
    }
  }
  return proposals;
}

}  // namespace cupola::cuda::gemv
