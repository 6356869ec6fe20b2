#include "cuda/tactics/gemm/halo_tiling.h"

#include <algorithm>
#include <numeric>

namespace cupola::cuda {
namespace {

constexpr int kLayerRows = 64, kShortestStep = 32;
constexpr int kMostPatchStages = 6, kMostFilterStages = 12, kMostResidentBursts = 64;
/// A wider wgmma takes longer than shared memory does to feed it.
constexpr int kWidestHolding = 32;

int rows_of(const Ints& box) { return static_cast<int>(box[0] * box[1] * box[2]); }

int64_t across(const HaloWork& work, const HaloTiling& t) {
  return tiles_over(work.columns, t.columns);
}

/// For each block of a cluster.
Expr tiles_of(const HaloWork& work, const HaloTiling& t) {
  const Ints tile = t.tile(work);
  Expr places = work.sizes[0];
  for (size_t i = 0; i < tile.size(); ++i) places = places * ceil_div(work.sizes[i + 1], tile[i]);
  return ceil_div(places, t.cluster) * across(work, t) * work.phases();
}

bool has_registers(const HaloWork& work, const HaloTiling& t) {
  constexpr int kWorking = 56, kForLoop = 36, kForResiduals = 32;
  const int moments = work.group > 0 ? t.columns / 4 / t.piece(work) * 2 + t.columns / 32 : 0;
  // The rows of two groups of wgmmas are held at once, but not during the epilogue.
  const int rows = t.holds_rows ? 8 * work.first_axis().reach(t.layers) : 0;
  return t.layers * (t.columns / 2 + 2) + moments + std::max(kWorking, rows + kForLoop) +
             (work.has_residual ? kForResiduals : 0) <=
         t.roles().registers();
}

/// Picks the burst, and divides the shared memory. False if there is too little.
bool fit(HaloTiling& t, const HaloWork& work, const Target& target) {
  // Held rows take turns in two sets of registers, so a burst has an even number of turns.
  const int taps = work.taps(),
            unit = !t.holds_rows ? 1
                                 : work.first_axis().taps * (t.step_bytes == kShortestStep ? 2 : 1);
  // A patch is released only in the next step's second burst.
  const int most = std::min((t.resident ? 36 : 24) * 1024 / (t.columns * t.step_bytes),
                            std::max(taps / 2, unit));
  t.burst = most / unit * unit;
  while (t.burst > 0 && taps % t.burst != 0) t.burst -= unit;
  if (t.burst == 0) return false;

  const auto grow = [&](int HaloTiling::* stages, int limit) {
    t.*stages = most_that_fit(limit, target.shared_bytes,
                              [&](int count) { return t.*stages = count, t.shared(work); });
    return t.*stages;
  };
  t.filter_stages = t.resident ? t.steps(work) * taps / t.burst : 4;
  if (t.filter_stages > kMostResidentBursts) return false;
  // Short steps need more patches in flight.
  if (grow(&HaloTiling::patch_stages, t.resident ? kMostPatchStages : taps < 9 ? 4 : 3) < 2)
    return false;
  if (!t.resident) grow(&HaloTiling::filter_stages, kMostFilterStages);
  return true;
}

Counts counts_of(const HaloWork& work, const HaloTiling& t, const Bindings& usual) {
  const double steps = t.steps(work), rows = rows_of(t.tile(work));
  const double depth_bytes = steps * work.taps() * t.step_bytes, weights = depth_bytes * t.columns;
  const HaloAxis& first = work.first_axis();
  // Held rows are read less often, but a warp waits about as long for them as for as many again.
  const double row_reads = t.holds_rows ? 2. * first.reach(t.layers) / (t.layers * first.taps) : 1;
  const double patches = steps * rows_of(t.patch(work)) * t.step_bytes;
  const double bursts = steps * work.taps() / t.burst;
  const int ops = work.epilogue_ops + 2 + (work.group > 0 ? 6 : 0);
  // With one layer, each wgmma waits for the one before it.
  const double stalls = t.layers == 1 ? 1.25 : 1;
  return {.kernel = "gemm/halo",
          .footprint = t.footprint(work),
          .tiles = tiles_of(work, t).evaluate(usual) * t.cluster,
          .at_once = t.ping_pong ? t.warpgroups : 1,
          .warps = 4 * t.stacks(),
          .flops = stalls * 2 * rows * weights / (2 * kAlignment) * work.atom->depth,
          .rate = work.atom->rate,
          .shared_bytes = stalls * rows * (depth_bytes * row_reads + weights / kLayerRows) +
                          patches + (t.resident ? 0 : weights),
          .instructions = t.layers * t.columns / 2. * (ops + (t.keeps_result(work) ? 0 : 4)),
          .overlaps = t.ping_pong,
          .input_bytes = patches,
          .weight_bytes = t.resident ? 0 : weights / t.cluster,
          .steps = bursts,
          .barriers = 1,
          .refills = t.resident ? steps / t.patch_stages : bursts / t.filter_stages,
          .blocking_loads = !t.ping_pong && work.has_residual ? t.layers * t.columns / 128. : 0,
          .results = rows * t.columns * (work.has_residual ? 2 : 1),
          .resident_bytes = t.resident ? weights : 0,
          .copied_bytes = static_cast<double>(work.copied_bytes.evaluate(usual))};
}

/// The longest step that multiplies no more zeros than the shortest does, and half of it.
std::vector<int> step_sizes(const HaloWork& work) {
  const auto padded = [&](int step_bytes) {
    return HaloTiling{.step_bytes = step_bytes}.steps(work) * step_bytes;
  };
  int longest = kStepBytes;
  while (padded(longest) > padded(kShortestStep)) longest /= 2;
  return longest == kStepBytes ? std::vector{longest, longest / 2} : std::vector{longest};
}

std::vector<HaloTiling> shapes(const HaloWork& work) {
  std::vector<HaloTiling> all;
  int narrower = 0;
  for (int columns : {8, 16, 32, 48, 64, 80, 96, 128, 160}) {
    if ((work.group > 0 && !HaloTiling{.columns = columns}.keeps_result(work)) ||
        (columns < 32 && columns < work.columns) ||
        balanced(work.columns, columns) <= std::exchange(narrower, columns)) {
      continue;
    }
    for (int step_bytes : step_sizes(work)) {
      for (int layers : {1, 2, 3, 4, 6, 8}) {
        for (bool ping_pong : {true, false}) {
          HaloTiling t{2, layers, columns, step_bytes, ping_pong};
          const Ints patch = t.patch(work);
          if (!has_registers(work, t) || std::ranges::max(patch) > kLongestBox) {
            continue;
          }
          all.push_back(t);
          t.holds_rows = true;
          if (columns <= kWidestHolding && layers > work.first_axis().dilation &&
              work.first_axis().taps > 1 && has_registers(work, t)) {
            all.push_back(t);
          }
        }
      }
    }
  }
  return all;
}

}  // namespace

std::string format_as(const HaloAxis& axis) {
  return fmt::format("halo::Axis{{{}, {}, {}, {}}}", axis.taps, axis.dilation, axis.padding,
                     axis.phases);
}

int HaloTiling::run(const HaloWork& work) const {
  return keeps_result(work) ? work.kept_run : std::gcd(columns / 4, 8);
}

int HaloTiling::piece(const HaloWork& work) const { return std::gcd(work.group, run(work)); }

int HaloTiling::steps(const HaloWork& work) const {
  int64_t count = 0;
  for (int64_t bytes : work.part_bytes) count += tiles_over(bytes, step_bytes);
  return static_cast<int>(count);
}

Ints HaloTiling::tile(const HaloWork& work) const {
  const int64_t stack = int64_t{layers} * stacks();
  return work.is_volume ? Ints{stack, 8, 8} : Ints{1, 8 * stack, 8};
}

Ints HaloTiling::patch(const HaloWork& work) const {
  Ints box = tile(work);
  for (size_t i = 0; i < box.size(); ++i) box[i] = work.axes[i].reach(static_cast<int>(box[i]));
  return box;
}

SharedLayout HaloTiling::shared(const HaloWork& work) const {
  const auto rows = static_cast<int>(
      8 * tiles_over(int64_t{rows_of(patch(work))} * step_bytes, int64_t{8} * kStepBytes));
  return {{{"patches", SharedType::stage(rows), patch_stages},
           {"filter", SharedType::of(DType::u8), filter_stages, burst, columns * step_bytes},
           {"patch_ring", SharedType::ring(patch_stages)},
           {"filter_ring", SharedType::ring(filter_stages, cluster)}}};
}

Footprint HaloTiling::footprint(const HaloWork& work) const {
  return {roles().threads(), shared(work).bytes(), cluster};
}

PersistentGrid HaloTiling::grid(const HaloWork& work) const {
  const int64_t kept = resident || work.group > 0 ? across(work, *this) : 1;
  return {tiles_of(work, *this), kept * (resident ? work.phases() : 1)};
}

Expr HaloTiling::blocks(const HaloWork& work, const Target& target) const {
  return grid(work).workers(target.multiprocessors / cluster) * cluster;
}

Expr HaloTiling::moment_parts(const HaloWork& work, const Target& target) const {
  return blocks(work, target) / across(work, *this) *
         (int64_t{4} * warpgroups * work.group / piece(work));
}

std::vector<Offer> offer_tilings(const HaloWork& work, const Setting& setting, size_t most) {
  const Target& target = setting.target();
  std::vector<Offer> offers;
  const auto add = [&](HaloTiling t) {
    const int64_t places = target.multiprocessors / t.cluster, unit = t.grid(work).unit;
    if (unit > places || !fit(t, work, target)) return false;
    Counts counts = counts_of(work, t, setting.usual);
    // Workers come in whole units, which may leave multiprocessors idle.
    if (counts.tiles > target.multiprocessors)
      counts.tiles = counts.tiles * places / (places / unit * unit);
    Offer& offer =
        offers.emplace_back(Offer{t, setting.cost.estimate(counts), counts.footprint, t.columns});
    if (work.group > 0) offer.tiling["moment_parts"] = t.moment_parts(work, target);
    return true;
  };
  for (const HaloTiling& shape : shapes(work)) {
    HaloTiling resident = shape, paired = shape;
    resident.resident = true;
    paired.cluster = 2;
    if (!add(resident)) add(shape), add(paired);
  }
  std::ranges::stable_sort(offers, {}, &Offer::microseconds);
  // Tilings that differ only in how their operands arrive take much the same time.
  std::set<std::tuple<int, int, bool, bool>> seen;
  std::erase_if(offers, [&](const Offer& offer) {
    const auto t = offer.tiling.get<HaloTiling>();
    return seen.size() == most ||
           !seen.emplace(t.columns, t.layers, t.holds_rows, t.ping_pong).second;
  });
  return offers;
}

}  // namespace cupola::cuda
