#include "cuda/tactics/gemm/persistent_tiling.h"

#include <algorithm>

namespace cupola::cuda {
namespace {

constexpr int kMostStages = 12;

constexpr size_t kMostOffers = 5;

int64_t slices_of(const PersistentWork& work, const PersistentTiling& t) {
  return tiles_over(work.layer.columns, t.columns);
}

/// How many tiles there are for each block of a cluster.
Expr tiles_of(const PersistentWork& work, const PersistentTiling& t) {
  const Expr down = t.patches ? work.patches.value().tiles(t.height(), t.width())
                              : work.lines * ceil_div(work.pixels, t.rows());
  return ceil_div(down, t.cluster) * slices_of(work, t);
}

/// The rows of the left factor in a stage, and how many stages a tile takes.
std::pair<int, int> stages_of(const PersistentWork& work, const PersistentTiling& t) {
  if (!t.patches) return {t.rows(), work.layer.steps};
  const Planar& planar = work.patches.value();
  const int rows = planar.down.reach(t.height()) * planar.along.reach(t.width());
  return {(rows + 7) / 8 * 8, work.layer.steps / planar.down.taps / planar.along.taps};
}

int stage_bytes(const PersistentWork& work, const PersistentTiling& t) {
  return (stages_of(work, t).first + (t.resident ? 0 : t.columns)) * kStepBytes;
}

int64_t resident_bytes(const PersistentWork& work, const PersistentTiling& t) {
  const int64_t next = work.next ? work.next->steps * whole_panels(*work.next) : 0;
  return t.resident ? (int64_t{work.layer.steps} * t.columns + next) * kStepBytes : 0;
}

/// Divides the shared memory. The ring comes first, up to a depth that hides a copy's latency, and
/// then the panels' buffers. False if there is too little.
bool fit(PersistentTiling& t, const PersistentWork& work, const Target& target) {
  const int panels =
      t.warpgroup_rows / 64 * t.columns / work.layer.layers / work.layer.panel_columns;
  const int bytes = stage_bytes(work, t);
  const int enough =
      std::min(3 * stages_of(work, t).second, (t.resident ? 96 : 160) * 1024 / bytes);
  for (int buffers = panels; buffers >= (work.layer.has_residual ? panels : 1); --buffers) {
    if (panels % buffers != 0) continue;
    t.buffers = buffers;
    t.stages = most_that_fit(kMostStages, target.shared_bytes,
                             [&](int stages) { return t.stages = stages, t.shared(work); });
    if (t.stages >= std::max(enough, 4)) break;
  }
  return t.stages >= 3;
}

Counts counts_of(const PersistentWork& work, const PersistentTiling& t, const Bindings& usual) {
  const PersistentLayer &layer = work.layer,
                        next = work.next.value_or(PersistentLayer{.panel_columns = 1});
  const auto next_columns = static_cast<double>(next.columns);
  const auto [rows, stages] = stages_of(work, t);
  const double steps = layer.steps, rows_bytes = t.rows() * kStepBytes;
  const double results = 1. * t.columns / layer.layers;
  return {
      .kernel = "gemm/persistent",
      .footprint = t.footprint(work),
      .tiles = tiles_of(work, t).evaluate(usual) * t.cluster,
      .at_once = t.ping_pong ? t.warpgroups : 1,
      .warps = t.ping_pong ? 4 : 4 * t.warpgroups,
      .flops =
          2. * t.rows() * 4 * work.atom->depth * (steps * t.columns + next.steps * next_columns),
      .rate = work.atom->rate,
      .shared_bytes = rows_bytes / 64 * (steps * (64 + t.columns) + next.steps * next_columns),
      .instructions = t.warpgroup_rows / 128. *
                      (results * (layer.epilogue_ops + 2) + next_columns * (next.epilogue_ops + 2)),
      .overlaps = t.ping_pong,
      .input_bytes = 1. * stages * rows * kStepBytes,
      .weight_bytes = t.resident ? 0 : steps * t.columns * kStepBytes / t.cluster,
      .steps = 1. * stages,
      .barriers = t.warpgroup_rows / 64. * results / layer.panel_columns / t.buffers,
      .refills = 1. * stages / t.stages,
      .results = t.rows() * (results * (layer.has_residual ? 2 : 1) + next_columns),
      .resident_bytes = static_cast<double>(resident_bytes(work, t))};
}

std::vector<PersistentTiling> shapes(const PersistentWork& work) {
  std::vector<PersistentTiling> all;
  for (int columns : {64, 128, 192, 256}) {
    if (columns % (work.layer.layers * work.layer.panel_columns) != 0) continue;
    if (columns > 64 && balanced(work.layer.columns, columns) <= columns - 64) continue;
    for (const auto& [warpgroups, warpgroup_rows] : {std::pair{2, 64}, {2, 128}, {3, 64}}) {
      for (bool ping_pong : {false, true}) {
        const PersistentTiling t{warpgroups, warpgroup_rows, columns, ping_pong};
        const bool relays =
            warpgroups == 2 && warpgroup_rows == 64 && columns == work.layer.columns;
        if (t.spare_registers() >= 48 && (relays || !work.next)) all.push_back(t);
      }
    }
  }
  return all;
}

}  // namespace

SharedLayout PersistentTiling::shared(const PersistentWork& work) const {
  const int warps = 4 * warpgroups;
  SharedArrays arrays{{"left", SharedType::stage(stages_of(work, *this).first), stages},
                      {"right", SharedType::stage(columns), resident ? work.layer.steps : stages},
                      {"panels", work.layer.panel(), warps, buffers}};
  if (work.next) {
    arrays.emplace_back("relay_weights", SharedType::stage(whole_panels(*work.next)),
                        work.next->steps);
    arrays.emplace_back("relay_panels", work.next->panel(), warps, 1);
  }
  return {arrays + SharedArrays{{"ring", SharedType::ring(stages, cluster)},
                                {"weights_landed", SharedType::barrier()},
                                {"residuals_landed", SharedType::barrier(), warps}}};
}

Footprint PersistentTiling::footprint(const PersistentWork& work) const {
  return {roles().threads(), shared(work).bytes(), cluster};
}

PersistentGrid PersistentTiling::grid(const PersistentWork& work) const {
  return {tiles_of(work, *this), resident ? slices_of(work, *this) : 1};
}

std::vector<Offer> offer_tilings(const PersistentWork& work, const Setting& setting) {
  std::vector<Offer> offers;
  const bool reverses = static_cast<double>(work.bytes().evaluate(setting.usual)) > kCachedBytes;
  const auto add = [&](PersistentTiling t) {
    const int64_t together = t.resident ? slices_of(work, t) : t.cluster;
    if (together > setting.target().multiprocessors || !fit(t, work, setting.target())) return;
    offers.push_back({t, setting.cost.estimate(counts_of(work, t, setting.usual)),
                      t.footprint(work), t.columns, reverses});
  };
  for (const PersistentTiling& shape : shapes(work)) {
    // A block that fetches its weights again for each tile gains nothing by doing so alone.
    PersistentTiling paired = shape, resident = shape;
    paired.cluster = 2;
    resident.resident = true;
    if (!work.next) add(paired);
    add(resident);
    resident.patches = true;
    if (work.patches) add(resident);
  }
  std::ranges::stable_sort(offers, {}, &Offer::microseconds);
  if (offers.size() > kMostOffers) offers.erase(offers.begin() + kMostOffers, offers.end());
  return offers;
}

}  // namespace cupola::cuda
