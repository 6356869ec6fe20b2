#include "cuda/tactics/gemm/cp_async_tiling.h"

#include <algorithm>

namespace cupola::cuda {
namespace {

constexpr int kMostStages = 16;

/// The ways to divide a tile among groups.
std::vector<CpAsyncTiling> shapes(bool has_warpgroups, bool has_cp_async) {
  std::vector<CpAsyncTiling> all;
  for (int columns : {16, 32, 64}) {
    all.push_back({16, columns, false, 1, 1, 4});
    all.push_back({32, columns, false, 2, 1, 2});
  }
  all.push_back({32, 128, false, 1, 4, 1});
  if (has_warpgroups) {
    for (int columns : {16, 32, 48, 64, 96, 128}) {
      all.push_back({64, columns, true, 1, 1, 1});
      all.push_back(columns % 32 == 0 ? CpAsyncTiling{64, columns, true, 1, 2, 1}
                                      : CpAsyncTiling{64, columns, true, 1, 1, 2});
    }
    for (int columns : {16, 32, 48, 64, 96, 128, 192, 256})
      all.push_back({128, columns, true, 2, 1, 1});
    return all;
  }
  for (int columns : {16, 32, 48}) all.push_back({64, columns, false, 2, 1, 4});
  for (int columns : {16, 32, 48}) all.push_back({64, columns, false, 4, 1, 1});
  for (int columns : {64, 96}) all.push_back({64, columns, false, 2, 2, 2});
  for (int columns : {64, 96, 128}) all.push_back({64, columns, false, 2, 2, 1});
  for (int columns : {32, 64, 96, 128}) all.push_back({128, columns, false, 4, 2, 1});
  all.push_back({128, 256, false, 2, 4, 1});
  if (!has_cp_async) {
    for (int columns : {64, 128}) all.push_back({128, columns, false, 2, 2, 1});
    return all;
  }
  all.push_back({128, 64, false, 2, 2, 1, true});
  all.push_back({128, 128, false, 2, 2, 1, true});
  all.push_back({128, 128, false, 2, 4, 1, true});
  all.push_back({128, 192, false, 2, 4, 1, true});
  all.push_back({128, 256, false, 2, 4, 1, true});
  all.push_back({256, 64, false, 4, 1, 1, true});
  all.push_back({256, 128, false, 4, 2, 1, true});
  return all;
}

/// A product at its usual sizes.
class Sizes {
 public:
  Sizes(const CpAsyncWork& work, const Setting& setting)
      : work_(work),
        target_(setting.target()),
        usual_(setting.usual),
        batches_(work.batches.evaluate(setting.usual)),
        rows_(work.rows.evaluate(setting.usual)),
        columns_(work.columns.evaluate(setting.usual)),
        steps_(
            tiles_over(work.depth.evaluate(setting.usual) * size_of(work.atom.left), kStepBytes)) {}

  [[nodiscard]] int64_t steps(const CpAsyncTiling& t) const { return tiles_over(steps_, t.split); }

  [[nodiscard]] int64_t blocks(const CpAsyncTiling& t) const {
    return batches_ * tiles_over(rows_, t.rows) * tiles_over(columns_, t.columns) * t.split;
  }

  [[nodiscard]] bool is_wasteful(const CpAsyncTiling& t) const {
    const bool idle_share = (t.split - 1) * steps(t) >= steps_;
    if (t.pipelined) {
      return t.split > 1 || !work_.in_memory || work_.has_norm ||
             3 * blocks(t) < int64_t{2} * target_.multiprocessors;
    }
    return t.split > 1 &&
           (idle_share || t.rows < 8 * t.split || blocks(t) > int64_t{2} * target_.multiprocessors);
  }

  [[nodiscard]] Counts counts(const CpAsyncTiling& t, const Footprint& footprint) const {
    const Atom& atom = work_.atom;
    const auto count = static_cast<double>(steps(t));
    const double area = t.rows * t.columns, bytes = count * kStepBytes;
    const double left = bytes * static_cast<double>(std::min<int64_t>(t.rows, rows_)),
                 right = bytes * t.columns;
    const double operands = bytes * (t.rows * t.column_groups + t.columns * t.row_groups);
    // For each chunk that a thread copies or computes, and each word that it rounds.
    const double instructions =
        bytes / 16 *
            (t.rows * ((work_.in_memory ? 5 : 50) + (work_.has_norm ? 25 : 0)) + t.columns * 5) +
        (atom.rounds ? operands / 4 : 0) +
        (atom.promotes ? count * area * (t.warpgroups ? t.depth_groups : 4) : 0);
    return {
        .kernel = t.warpgroups ? "gemm/cp_async wgmma" : "gemm/cp_async mma",
        .footprint = footprint,
        .tiles = blocks(t),
        .at_once = std::min(512 / t.threads(), blocks_fitting(footprint.shared_bytes, target_)),
        .warps = t.threads() / 32,
        .flops = 2 * area * count * 4 * atom.depth,
        .rate = atom.rate,
        .shared_bytes = operands,
        .instructions = instructions / t.threads(),
        .overlaps = t.pipelined,
        .input_bytes = left + (work_.right_is_weight ? 0 : right),
        .weight_bytes = work_.right_is_weight ? right : 0,
        .steps = count,
        .barriers = t.pipelined ? 0 : count / t.burst,
        .refills = count > t.stages ? count / t.ahead : 0,
        .blocking_loads = work_.in_memory ? 0 : count,
        .results = area / t.split,
        .partial_sums = t.split * t.depth_groups > 1 ? area * t.depth_groups : 0,
        .copied_bytes = work_.repack ? static_cast<double>(work_.left_bytes.evaluate(usual_)) : 0};
  }

 private:
  const CpAsyncWork& work_;
  const Target& target_;
  const Bindings& usual_;
  int64_t batches_, rows_, columns_, steps_;
};

/// Gives a tiling as many stages as it can use and `room` holds. False if that is too few.
bool fit_stages(CpAsyncTiling& t, int64_t steps, bool steps_are_fixed, int room) {
  if (t.pipelined) {
    t.stages = t.ahead =
        most_that_fit(4, room, [&](int stages) { return t.stages = stages, t.shared(); });
    return t.stages >= 2;
  }
  const int lag = t.warpgroups ? 1 : 0, least = lag + 2;
  const int wanted =
      static_cast<int>(std::clamp<int64_t>(steps, steps_are_fixed ? 1 : least, kMostStages));
  for (t.stages = wanted; t.stages >= std::min(wanted, least); --t.stages) {
    // A ring that never wraps round needs no stage to spare, and fewer barriers.
    const bool wraps = !steps_are_fixed || t.stages != steps;
    t.ahead = std::min(wraps ? t.stages - 1 - lag : t.stages, 6);
    t.burst = wraps                 ? 1
              : t.stages % 3 == 0   ? 3
              : t.stages % 2 == 0   ? 2
              : t.stages == t.ahead ? t.stages
                                    : 1;
    if (t.shared().bytes() <= room) return true;
  }
  return false;
}

/// The same where copies pass through registers. A burst is as long as those and `room` allow, and
/// divides the steps. The ring takes a second if it can, which saves a barrier.
bool fit_bursts(CpAsyncTiling& t, const CpAsyncWork& work, int64_t steps, int room) {
  constexpr int kMostCopyRegisters = 96, kMostRegisters = 176;
  const bool steps_are_fixed = work.depth.is_constant();
  for (t.burst = !steps_are_fixed ? 1 : work.in_memory ? 6 : 2; t.burst > 0; --t.burst) {
    if (steps % t.burst != 0 || t.copy_registers() > kMostCopyRegisters ||
        t.copy_registers() + t.sum_registers() > kMostRegisters) {
      continue;
    }
    t.ahead = t.burst;
    for (int bursts = steps_are_fixed && steps == t.burst ? 1 : 2; bursts > 0; --bursts) {
      t.stages = bursts * t.burst;
      if (t.shared().bytes() <= room) return true;
    }
  }
  return false;
}

}  // namespace

int CpAsyncTiling::threads() const {
  return (warpgroups ? 128 : 32) * row_groups * column_groups * depth_groups;
}

SharedLayout CpAsyncTiling::shared() const {
  const SharedArrays ring{{"left", SharedType::stage(rows), stages},
                          {"right", SharedType::stage(columns), stages}};
  const SharedArrays sums = inbox(rows, columns, split, depth_groups);
  // Alone, a block can reuse its ring. In a cluster the sums arrive while it is still in use.
  if (split == 1) return {{moments(rows)}, ring, sums};
  return {ring + sums + SharedArrays{moments(rows)}};
}

Footprint CpAsyncTiling::footprint(const Atom& atom, const Target& target) const {
  const int held = sum_registers() * (warpgroups && atom.promotes ? 2 : 1) +
                   (hardware_of(target).has.cp_async ? 0 : copy_registers());
  const int bytes = shared().bytes();
  const bool two_fit = blocks_fitting(bytes, target) >= 2 && held <= 64;
  return {threads(), bytes, split, two_fit ? 2 : 1};
}

std::vector<Offer> offer_tilings(const CpAsyncWork& work, const Setting& setting) {
  const Target& target = setting.target();
  const Sizes sizes(work, setting);
  const Features& has = hardware_of(target).has;
  const int most_split = work.has_norm ? 1 : has.largest_cluster;
  std::vector<Offer> offers;
  for (CpAsyncTiling t : shapes(has.wgmma && !work.atom.rounds, has.cp_async)) {
    if (work.atom.promotes && t.sum_registers() > 96) continue;  // Their parts would spill.
    t.repack = work.repack;
    for (int split : {1, 2, 4, 8}) {
      t.split = split;
      if (split > most_split || sizes.is_wasteful(t)) continue;
      // With half the shared memory, the next kernel can move in and fetch its weights.
      int previous = 0;
      for (int room : {half_of_shared(target), target.shared_bytes}) {
        const bool fits = has.cp_async
                              ? fit_stages(t, sizes.steps(t), work.depth.is_constant(), room)
                              : fit_bursts(t, work, sizes.steps(t), room);
        if (!fits || std::exchange(previous, t.stages) == t.stages) continue;
        const Footprint footprint = t.footprint(work.atom, target);
        offers.push_back(
            {t, setting.cost.estimate(sizes.counts(t, footprint)), footprint, t.columns});
      }
    }
  }
  return offers;
}

}  // namespace cupola::cuda
