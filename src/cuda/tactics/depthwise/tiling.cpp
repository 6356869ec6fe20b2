#include "cuda/tactics/depthwise/tiling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

namespace cupola::cuda {
namespace {

constexpr int kMostWarps = 16, kMostProposals = 64;
/// This bounds the unrolled code, and so the time to compile and to fetch it.
constexpr double kMostInstructions = 3000;

int over(int size, int tile) { return static_cast<int>(tiles_over(size, tile)); }

/// The sizes that follow from a tiling, and what they cost.
class Shapes {
 public:
  Shapes(const DepthwiseWork& work, const DepthwiseTiling& t)
      : work_(work),
        t_(t),
        down_(work.planar.down),
        along_(work.planar.along),
        size_(static_cast<int>(size_of(work.dtype))),
        steps_(over(work.input_chunks, 2)),
        sixteens_(over(work.projected, 16)),
        warp_blocks_(t.warp_rows() / 16) {}

  [[nodiscard]] int split() const { return work_.projected > 0 ? t_.slices(work_) : 1; }
  [[nodiscard]] int warps() const { return t_.strips * t_.groups; }
  /// The blocks of 16 by 16 sums that a warp projects.
  [[nodiscard]] int warp_tiles() const { return warp_blocks_ * (sixteens_ / t_.column_groups); }

  /// ldmatrix takes 16 pixels at a time, and so may read eight more than there are.
  [[nodiscard]] SharedType patch() const {
    return SharedType::tile(work_.dtype, down_.reach(t_.height()) * 4 * t_.lane_pixels + 8,
                            t_.patch_depth(work_));
  }

  [[nodiscard]] SharedLayout shared() const {
    const int depth = t_.filtered_depth(work_);
    const SharedType word = SharedType::of(atom_for(work_.dtype)->sums);
    SharedArrays arrays{{"patch", patch()}, {"taps", word, t_.slice_channels() / 16, taps(), 16}};
    if (work_.projected == 0) return {std::move(arrays)};
    arrays.emplace_back("filtered",
                        SharedType::tile(work_.dtype, t_.warp_rows() * t_.row_groups, depth));
    arrays.emplace_back("weights", SharedType::packed_pair(), depth * size_ / 32, sixteens_);
    return {std::move(arrays) + inbox(t_.height() * t_.width, 16 * sixteens_, split())};
  }

  /// A guess at the fewest that avoid spills.
  [[nodiscard]] int registers() const {
    const int open_lines = std::min(t_.lines, over(down_.span(), down_.stride));
    const int front = t_.rounds * (4 * steps_ + (has_bytes() ? 12 : 4)) + 2 * taps() +
                      2 * open_lines * outputs() + 2 * along_.reach(outputs()) +
                      (steps_ > 0 ? 3 * t_.batch * t_.lane_pixels : 0);
    const int early = std::min(8 * warp_tiles() / split(), 24) * (work_.projected > 0 ? 1 : 0);
    return 24 + early + std::max(front, 12 * warp_tiles());
  }

  /// That a warp issues to expand and filter.
  [[nodiscard]] double instructions() const {
    const int borrowed = std::max(along_.reach(outputs()) - t_.lane_pixels, 0);
    const double pixel = steps_ > 0 ? 3.5 * steps_ + 2. * work_.inner_ops + 1 : 3;
    const double line =
        t_.lane_pixels * pixel + (has_bytes() ? 2. * t_.lane_pixels + borrowed : 4. * borrowed);
    const int products = has_bytes() ? taps() / work_.phases() : taps();
    const double output = 2. * (products + work_.outer_ops) + (work_.projected > 0 ? 3 : 6);
    return t_.rounds * (down_.reach(t_.lines) * line + t_.lines * outputs() * output + taps());
  }

  /// How many pairs of fragments all warps read for a step of the projection.
  [[nodiscard]] int projection_reads() const {
    return t_.row_groups * t_.column_groups * (warp_blocks_ + sixteens_ / t_.column_groups);
  }

  /// Roughly the cycles of that step, by which to share it among the warps.
  [[nodiscard]] int projection_step() const {
    return warp_tiles() * (6 + 13 * over(t_.row_groups * t_.column_groups, 4)) +
           4 * projection_reads();
  }

  [[nodiscard]] Counts counts(const Footprint& footprint, int64_t blocks, int fit) const {
    const Atom& atom = *atom_for(work_.dtype);
    const int channels = t_.slice_channels(), pixels = t_.height() * t_.width;
    const bool projects = work_.projected > 0;
    const double steps = projects ? over(channels, atom.depth) : 0;
    const double sums = 256. * warp_tiles() * t_.row_groups * t_.column_groups;
    return {.kernel = "depthwise",
            .footprint = footprint,
            .tiles = blocks,
            .at_once = fit,
            .warps = warps(),
            .flops = 2 * sums * steps * atom.depth,
            .rate = atom.rate,
            .shared_bytes = 512 * steps * projection_reads(),
            .instructions = instructions(),
            .input_bytes = patch().bytes * (work_.input_in_memory ? 1 : 2.4),
            .weight_bytes = channels * (32. * steps_ + 4 * taps() + 16 * size_ * sixteens_),
            .steps = steps * warp_tiles(),
            .barriers = steps,
            .results = projects ? 16. * sixteens_ * pixels / split() : pixels * channels,
            .partial_sums = split() > 1 ? 16. * sixteens_ * pixels : 0};
  }

 private:
  [[nodiscard]] bool has_bytes() const { return size_ == 1; }
  [[nodiscard]] int taps() const { return down_.taps * work_.line_taps(); }
  [[nodiscard]] int outputs() const { return t_.lane_pixels / along_.stride; }

  const DepthwiseWork& work_;
  const DepthwiseTiling& t_;
  const Window &down_, &along_;
  int size_, steps_, sixteens_, warp_blocks_;
};

/// Shares the projection among the warps. False if there are too many sums for their registers.
bool share_projection(const DepthwiseWork& work, DepthwiseTiling& t) {
  const int sixteens = over(work.projected, 16), warps = t.strips * t.groups;
  const int blocks = over(t.height() * t.width, 16);
  double least = INFINITY;
  for (DepthwiseTiling other = t; other.column_groups <= std::min(sixteens, warps);
       ++other.column_groups) {
    if (sixteens % other.column_groups != 0) continue;
    other.row_groups = over(blocks, over(blocks, warps / other.column_groups));
    const Shapes shapes(work, other);
    if (shapes.warp_tiles() <= 12 && shapes.projection_step() < least) {
      least = shapes.projection_step();
      t = other;
    }
  }
  return least < INFINITY;
}

/// The tiles of pixels, each with the ways to share its lines among warps.
std::vector<DepthwiseTiling> pixel_tiles(const Planar& planar) {
  std::vector<DepthwiseTiling> all;
  const Window& along = planar.along;
  const int unit = std::lcm(2, along.stride);
  for (int lane_pixels = unit; lane_pixels <= 12; lane_pixels += unit) {
    const auto widest = [&](int own) {
      return (4 * own - along.span() + along.stride) / along.stride;
    };
    if (widest(lane_pixels) < 1) continue;
    const int width = balanced(planar.result[2], widest(lane_pixels));
    if (width <= widest(lane_pixels - unit)) continue;
    for (int strips : {1, 2, 3, 4, 6, 8}) {
      for (int lines = 1; lines <= 10 && planar.down.reach(lines) <= 31; ++lines) {
        const int needed = balanced(planar.result[1], strips * lines);
        if (needed > strips * (lines - 1) && needed > (strips - 1) * lines) {
          all.push_back({lane_pixels, width, strips, lines});
        }
      }
    }
  }
  return all;
}

}  // namespace

int DepthwiseWork::line_taps() const {
  if (!is_int8(dtype)) return planar.along.taps;
  return phases() * over(planar.along.span() + phases() - 1, 4);
}

int DepthwiseTiling::slices(const DepthwiseWork& work) const {
  return over(static_cast<int>(work.planar.groups), slice_channels());
}

int DepthwiseTiling::patch_depth(const DepthwiseWork& work) const {
  return work.input_chunks > 0 ? over(work.input_chunks, 2) * atom_for(work.dtype)->depth
                               : filtered_depth(work);
}

int DepthwiseTiling::filtered_depth(const DepthwiseWork& work) const {
  const int step = atom_for(work.dtype)->depth;
  return over(slice_channels(), step) * step;
}

SharedLayout DepthwiseTiling::shared(const DepthwiseWork& work) const {
  return Shapes(work, *this).shared();
}

Footprint DepthwiseTiling::footprint(const DepthwiseWork& work) const {
  const Shapes shapes(work, *this);
  return {32 * shapes.warps(), shapes.shared().bytes(), shapes.split(), resident};
}

std::vector<Proposal> propose_tilings(const DepthwiseWork& work, const Problem& problem) {
  const Target& target = problem.target;
  const int sixteens = over(static_cast<int>(work.planar.groups), 16);
  const int most_split = hardware_of(target).has.largest_cluster;
  const CostModel cost(problem);
  std::vector<std::pair<Estimate, DepthwiseTiling>> found;
  const auto consider = [&](DepthwiseTiling t, int64_t tiles) {
    // No warp may be idle in every slice.
    if (over(over(sixteens, t.slices(work)), t.rounds) != t.groups) return;
    if (work.projected > 0 && (t.slices(work) > most_split || !share_projection(work, t))) return;
    const Shapes shapes(work, t);
    const int input_lines = work.planar.down.reach(t.lines);
    t.batch = over(input_lines, over(input_lines, std::max(14 / t.lane_pixels, 1)));
    // Each of a multiprocessor's four schedulers has 512 registers for a lane.
    const int by_registers =
        shapes.registers() > 255 ? 0 : 512 / shapes.registers() / over(shapes.warps(), 4);
    if (by_registers == 0 || shapes.instructions() > kMostInstructions) return;
    const Footprint footprint = t.footprint(work);
    const int fit = std::min(by_registers, blocks_fitting(footprint.shared_bytes, target));
    if (fit == 0) return;
    t.resident = std::min(fit, 2);
    found.emplace_back(cost.estimate(shapes.counts(footprint, tiles * t.slices(work), fit)), t);
  };
  for (DepthwiseTiling t : pixel_tiles(work.planar)) {
    const int64_t tiles = work.planar.tiles(t.height(), t.width).evaluate(problem.usual);
    for (t.groups = 1; t.groups * t.strips <= kMostWarps; ++t.groups) {
      for (t.rounds = 1; t.rounds <= 4 && t.groups * (t.rounds - 1) < sixteens; ++t.rounds) {
        if (t.groups * t.strips >= 2) consider(t, std::max<int64_t>(tiles, 1));
      }
    }
  }
  std::ranges::stable_sort(found, {}, [](const auto& entry) { return entry.first.microseconds; });

  std::vector<Proposal> proposals;
  for (const auto& [estimate, tiling] : found | std::views::take(kMostProposals))
    proposals.push_back(estimate.propose(tiling));
  return proposals;
}

}  // namespace cupola::cuda
