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
  const int swizzled = 8 * kStepBytes / work.layer.step_bytes;
  return {(rows + swizzled - 1) / swizzled * swizzled,
          work.layer.steps / planar.down.taps / planar.along.taps};
}

int stage_bytes(const PersistentWork& work, const PersistentTiling& t) {
  return (stages_of(work, t).first + (t.resident ? 0 : t.columns)) * work.layer.step_bytes;
}

int64_t resident_bytes(const PersistentWork& work, const PersistentTiling& t) {
  const int64_t next = work.next ? work.next->steps * whole_panels(*work.next) * kStepBytes : 0;
  return t.resident ? int64_t{work.layer.steps} * t.columns * work.layer.step_bytes + next : 0;
}

/// Divides the shared memory. The ring comes first, up to a depth that hides a copy's latency, and
/// then the panels' buffers. False if there is too little.
bool fit(PersistentTiling& t, const PersistentWork& work, const Target& target) {
  const int panels = t.panels(work.layer);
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

/// How many times longer products of eight bits take than at the tensor cores' rate. Twice as many
/// columns of those can be resident, in ways that the weights of the cost model have not seen.
double idling_of(const PersistentWork& work, const PersistentTiling& t, const Setting& setting) {
  constexpr double kCopyCycles = 900;
  const auto [rows, stages] = stages_of(work, t);
  const double stage_cycles = 2. * t.rows() * t.columns * work.layer.step_bytes * work.layer.steps /
                              stages / hardware_of(setting.target()).rates.i8;
  double idling = std::max(kCopyCycles / (t.stages - 1) / stage_cycles, 1.);
  // A warpgroup leaves them idle while it promotes, unless another is multiplying.
  if (work.atom->promotes)
    idling *= t.ping_pong ? 1.6 : t.wgmma_columns(*work.atom) < t.columns ? 1.08 : 1;
  if (!t.resident) return idling;
  // Each slice has as many blocks, which may leave some multiprocessors over.
  const int64_t tiles = std::max<int64_t>(tiles_of(work, t).evaluate(setting.usual), 1);
  const int64_t all = setting.target().multiprocessors, busy = all - all % slices_of(work, t);
  return idling * static_cast<double>(tiles_over(tiles, busy)) /
         static_cast<double>(tiles_over(tiles, all));
}

Counts counts_of(const PersistentWork& work, const PersistentTiling& t, const Setting& setting) {
  const PersistentLayer &layer = work.layer,
                        next = work.next.value_or(PersistentLayer{.panel_columns = 1});
  const auto next_columns = static_cast<double>(next.columns);
  const auto [rows, stages] = stages_of(work, t);
  const double results = 1. * t.columns / layer.layers;
  const double steps = layer.steps, step_bytes = layer.step_bytes,
               rows_bytes = t.rows() * step_bytes;
  const double next_steps = next.steps * kStepBytes / step_bytes;
  // Every lane loads the scales and biases of its columns, by the way that operands take too.
  const double vectors = is_narrow(work.atom->left)
                             ? 64. * t.rows() / t.warpgroup_rows * results * layer.vector_bytes
                             : 0;
  const int wgmmas = t.columns / t.wgmma_columns(*work.atom);
  const double idling = is_narrow(work.atom->left) ? idling_of(work, t, setting) : 1;
  return {
      .kernel = "gemm/persistent",
      .footprint = t.footprint(work),
      .tiles = tiles_of(work, t).evaluate(setting.usual) * t.cluster,
      .at_once = t.ping_pong ? t.warpgroups : 1,
      .warps = t.ping_pong ? 4 : 4 * t.warpgroups,
      .flops = 2. * idling * rows_bytes / 32 * work.atom->depth *
               (steps * t.columns + next_steps * next_columns),
      .rate = work.atom->rate,
      .shared_bytes =
          rows_bytes / 64 * (steps * (64 * wgmmas + t.columns) + next_steps * next_columns) +
          vectors,
      .instructions = t.warpgroup_rows / 128. *
                      (results * (layer.epilogue_ops + 2) + next_columns * (next.epilogue_ops + 2)),
      .overlaps = t.ping_pong,
      .input_bytes = step_bytes * stages * rows,
      .weight_bytes = t.resident ? 0 : steps * t.columns * step_bytes / t.cluster,
      .steps = 1. * stages,
      .barriers = t.warpgroup_rows / 64. * results / layer.panel_columns / t.buffers,
      .refills = 1. * stages / t.stages,
      .results = t.rows() * (results * (layer.has_residual ? 2 : 1) + next_columns),
      .resident_bytes = static_cast<double>(resident_bytes(work, t))};
}

/// Widths that are no multiple of 64 are for layers whose waves they fill better.
std::vector<PersistentTiling> shapes(const PersistentWork& work) {
  const PersistentLayer& layer = work.layer;
  const int narrowest = layer.result_size == 2 && !work.next ? kNarrowPanel : layer.panel_columns;
  std::vector<PersistentTiling> all;
  int narrower = 0;
  for (int columns : {64, 96, 128, 160, 192, 256}) {
    if (columns % (layer.layers * narrowest) != 0 || (work.next && columns % 64 != 0) ||
        (columns > 64 && balanced(layer.columns, columns) <= columns - 64) ||
        (columns > 128 && balanced(layer.columns, columns) <= narrower)) {
      continue;
    }
    narrower = columns;
    for (const auto& [warpgroups, warpgroup_rows] : {std::pair{2, 64}, {2, 128}, {3, 64}}) {
      for (bool ping_pong : {false, true}) {
        PersistentTiling t{warpgroups, warpgroup_rows, columns, ping_pong};
        t.narrow_panels = columns % (layer.layers * layer.panel_columns) != 0;
        const bool relays =
            warpgroups == 2 && warpgroup_rows == 64 && columns == work.layer.columns;
        const int spare = t.spare_registers(work.layer);
        if (spare >= 48 && spare - t.part_registers(*work.atom) >= 32 && (relays || !work.next))
          all.push_back(t);
      }
    }
  }
  return all;
}

}  // namespace

bool PersistentTiling::suits(const PersistentWork& work, const Target& target) const {
  const PersistentLayer& layer = work.layer;
  return columns % (layer.layers * layer.panel_columns) == 0 &&
         (layer.has_residual ? panels(layer) == buffers : panels(layer) % buffers == 0) &&
         shared(work).bytes() <= target.shared_bytes;
}

SharedLayout PersistentTiling::shared(const PersistentWork& work) const {
  const int warps = 4 * warpgroups;
  SharedArrays arrays{{"left", work.layer.stage(stages_of(work, *this).first), stages},
                      {"right", work.layer.stage(columns), resident ? work.layer.steps : stages},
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

std::vector<Offer> offer_tilings(const PersistentWork& given, const Setting& setting) {
  std::vector<Offer> offers;
  const bool reverses = static_cast<double>(given.bytes().evaluate(setting.usual)) > kCachedBytes;
  const int multiprocessors = setting.target().multiprocessors;
  const auto add = [&](PersistentTiling t) {
    PersistentWork work = given;
    if (t.narrow_panels) work.layer.panel_columns = kNarrowPanel;
    const int64_t together = t.resident ? slices_of(work, t) : t.cluster;
    // With a tile to a block, further turns would be no different from the least.
    const bool has_idle_turns =
        t.ping_pong && t.warpgroups * t.warpgroup_rows > 128 &&
        tiles_of(work, t).evaluate(setting.usual) * t.cluster <= multiprocessors;
    if (together > multiprocessors || has_idle_turns || !fit(t, work, setting.target())) return;
    offers.push_back({t, setting.cost.estimate(counts_of(work, t, setting)), t.footprint(work),
                      t.columns, reverses});
  };
  for (const PersistentTiling& shape : shapes(given)) {
    // A block that fetches its weights again for each tile gains nothing by doing so alone.
    PersistentTiling paired = shape, resident = shape;
    paired.cluster = 2;
    resident.resident = true;
    if (!given.next) add(paired);
    add(resident);
    resident.patches = true;
    if (given.patches) add(resident);
  }
  std::ranges::stable_sort(offers, {}, &Offer::microseconds);
  if (offers.size() > kMostOffers) offers.erase(offers.begin() + kMostOffers, offers.end());
  return offers;
}

}  // namespace cupola::cuda
