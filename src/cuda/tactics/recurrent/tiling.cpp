#include "cuda/tactics/recurrent/tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "cuda/jit/parts.h"
#include "cuda/tactics/library/proposals.h"

namespace cupola::cuda {
namespace {

constexpr int kSpanBytes = 64, kSlabRegisters = 8;
/// These bound a kernel's code.
constexpr int kMostTiles = 8, kMostCellsAThread = 4;

int divide_up(int size, int unit) { return (size + unit - 1) / unit; }

/// The units of a block, in a team of up to `blocks`.
int units_for(const RecurrentLayer& layer, int blocks) {
  const int chunk = static_cast<int>(chunk_of(layer.dtype));
  return divide_up(layer.pitch, blocks * chunk) * chunk;
}

/// A step is a chain of latencies and of short bursts, which the templates' cost model, made for
/// throughput, does not describe. The figures are an H100's.
double cycles_a_step(const RecurrentLayer& layer, const RecurrentTiling& t, const RecurrentBlock& b,
                     const Rates& rates) {
  const double warps = t.down * t.along, passes = divide_up(t.batch, b.at_once);
  const double slabs = warps * b.tiles * passes;  // For each span.
  const double slab_flops = 2. * 16 * kSpanBytes / static_cast<double>(size_of(layer.dtype));
  const double groups = divide_up(b.at_once, 8);
  const int plain_rate = layer.dtype == DType::f64 ? rates.f64 : rates.f32;
  const double slab_cycles = b.atom ? 2 * slab_flops * 8 * groups / (rates.*b.atom->rate)
                                    : 1.2 * slab_flops * b.at_once / plain_rate;
  const double arithmetic = slabs * b.spans * slab_cycles / std::min(warps / 4, 1.);
  const double hidden_reads = warps * b.spans * passes * (b.atom ? 4 * groups : 2 * b.at_once);
  const double chain =
      passes * (100 + b.spans * (b.atom ? std::max(50., 32 * b.tiles * groups) : 20));
  const double streamed = slabs * (b.spans - b.held - b.stashed) * 1024 / 24;
  const double product =
      std::max({arithmetic, hidden_reads + slabs * b.stashed * 8, chain}) + 0.2 * chain + streamed;

  const double sums = 1. * t.along * t.batch * t.down * b.tiles * 16;
  const double cell_warps = divide_up(t.units * t.batch, 32);
  const double cells = 250 * b.cells_a_thread + sums / (b.atom ? 14 : 6) +
                       std::ceil(cell_warps / 4) * (40 + layer.gates * (20 + 2 * t.along));

  const auto bytes = static_cast<double>(size_of(layer.dtype) * t.batch * layer.pitch);
  const double trips = std::ceil(bytes / kAlignment / (32 * warps * b.in_flight));
  const double exchange = t.through_memory ? 700 + 500 * trips + bytes / 40
                          : b.team > 1     ? 280 + bytes / 24
                                           : 40;
  return product + cells + exchange;
}

double estimate(const RecurrentLayer& layer, const RecurrentTiling& t, const RecurrentBlock& b,
                const Problem& problem) {
  const Rates& rates = hardware_of(problem.target).rates;
  // Clusters cannot span the GPU's groups of multiprocessors, so some of those stay idle.
  const double usable = b.footprint.cluster > 2 ? 0.92 : 1;
  const double teams = std::max(std::floor(usable * problem.target.multiprocessors / b.team), 1.);
  const auto at_usual = [&](Expr size) {
    return static_cast<double>(size.evaluate(problem.usual));
  };
  const double jobs = at_usual(ceil_div(layer.batch, t.batch) * layer.directions);
  const double loading = 3000 + 1. * t.down * t.along * b.tiles * (b.held + b.stashed) * 1024 / 24;
  const double cycles = loading + at_usual(layer.steps) * cycles_a_step(layer, t, b, rates);
  return kLaunchMicroseconds * (t.through_memory ? 3 : 1) +
         std::max(std::ceil(jobs / teams), 1.) * cycles / rates.megahertz;
}

/// The units of a block, and whether its team exchanges through memory.
std::set<std::pair<int, bool>> teams_for(const RecurrentLayer& layer, const Target& target) {
  std::set<std::pair<int, bool>> teams;
  for (int blocks = 1; blocks <= hardware_of(target).has.largest_cluster; blocks *= 2) {
    teams.emplace(units_for(layer, blocks), false);
  }
  // A GPU that is not at hand may have fewer multiprocessors than a team has blocks.
  if (target.name.empty() && is_library_dtype(layer.dtype, target)) return teams;
  for (int count : {1, 2, 4, 8, 16}) {
    const int units = units_for(layer, std::max(target.multiprocessors / count, 1));
    if (units < layer.pitch) teams.emplace(units, true);
  }
  return teams;
}

}  // namespace

RecurrentBlock::RecurrentBlock(const RecurrentLayer& layer, const RecurrentTiling& t,
                               const Target& target) {
  atom = layer.is_coarse() && hardware_of(target).has.cp_async ? atom_for(layer.dtype) : nullptr;
  const SharedType element = SharedType::of(layer.dtype);
  const SharedType sum = SharedType::of(compute_type(layer.dtype));
  const int threads = 32 * t.down * t.along, words = sum.bytes / 4;
  team = divide_up(layer.pitch, t.units);
  tiles = divide_up(layer.gates * t.units, 16 * t.down);
  spans = divide_up(layer.pitch * element.bytes, kSpanBytes * t.along);
  at_once = std::min(t.batch, atom ? (tiles > 4 ? 8 : 16) : (tiles * words > 4 ? 2 : 4));
  cells_a_thread = divide_up(t.units * t.batch, threads);
  const int chunks = t.batch * layer.pitch * element.bytes / static_cast<int>(kAlignment);
  in_flight = t.through_memory ? std::min(divide_up(chunks, threads), threads > 256 ? 4 : 8) : 1;
  footprint = {.threads = threads,
               .cluster = t.through_memory ? 1 : team,
               .is_cooperative = t.through_memory};

  const int in_product =
      atom ? (tiles + 1) * 4 * divide_up(at_once, 8) : at_once * (2 * tiles * words + 4);
  const int spare = footprint.registers() - 44 - std::max(in_product + 16, 6 * in_flight) -
                    cells_a_thread * (6 + words * (1 + 2 * layer.gates));
  held = std::clamp(spare / (kSlabRegisters * tiles), 0, spans);

  // With these pitches, the rows that a warp reads or writes at once fill the banks.
  const int hidden_pitch = (t.along * spans | 1) * kSpanBytes / element.bytes;
  const int partial_pitch = 16 * t.down * tiles + 4;
  const bool is_cluster = footprint.cluster > 1;
  const auto layout = [&](int count) {
    return SharedLayout{{{"hidden", element, is_cluster ? 2 : 1, t.batch, hidden_pitch},
                         {"partial", sum, t.along, t.batch, partial_pitch},
                         {"stash", {"recurrent::Chunk", kAlignment}, count * tiles, 2, threads},
                         {"filled", SharedType::barrier(), is_cluster ? 2 : 0}}};
  };
  stashed = most_that_fit(spans - held, target.shared_bytes, layout);
  shared = layout(stashed);
  footprint.shared_bytes = shared.bytes();
  fits = spare >= 0 && tiles <= kMostTiles && cells_a_thread <= kMostCellsAThread &&
         footprint.shared_bytes <= target.shared_bytes;
}

std::vector<Proposal> recurrent_tilings(const RecurrentLayer& layer, const Problem& problem) {
  constexpr int kMostBatch = 64, kMostWarps = 16, kArrangements = 3;
  const auto usual_batch = std::clamp<uint64_t>(layer.batch.evaluate(problem.usual), 1, kMostBatch);
  std::vector<Proposal> proposals;
  for (const auto& [units, through_memory] : teams_for(layer, problem.target)) {
    for (int batch = static_cast<int>(std::bit_ceil(usual_batch)); batch > 0; batch /= 2) {
      std::vector<Proposal> arrangements;
      for (int down : {1, 2, 3, 4, 6, 8, 12, 16}) {
        for (int along = 1; down * along <= kMostWarps; along *= 2) {
          const RecurrentTiling t{units, batch, down, along, through_memory};
          const RecurrentBlock block(layer, t, problem.target);
          if (block.fits) arrangements.push_back({t, estimate(layer, t, block, problem)});
        }
      }
      std::ranges::stable_sort(arrangements, {}, &Proposal::microseconds);
      arrangements.resize(std::min<size_t>(arrangements.size(), kArrangements));
      proposals.insert(proposals.end(), arrangements.begin(), arrangements.end());
    }
  }
  std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
  return proposals;
}

}  // namespace cupola::cuda
