#include "cpu/interpreter/traversal.h"

#include <algorithm>

namespace cupola::cpu {
namespace {

/// Strided strips that lie side by side touch the same cache lines. This many stay cached even
/// if they lie a power of two apart, so a transpose goes tile by tile.
constexpr int64_t kTileLanes = 64;

/// The operations' arrays should stay in the first-level cache together.
int64_t widest_run(const Routine& routine) {
  constexpr int64_t kCacheBytes = 24 << 10, kFewest = 128, kMost = 1024;
  int64_t lane_bytes = 1;
  for (const Operation& operation : routine.operations) lane_bytes += size_of(operation.dtype);
  return std::clamp(kCacheBytes / lane_bytes / kFewest * kFewest, kFewest, kMost);
}

/// Roughly the cycles that a load or a store takes for each lane.
double access_cycles(const Operation& operation, int64_t step, bool is_tiled) {
  if (step == 0 || step == 1) return 0.25;
  const double cycles = std::abs(step) < 16 ? 1 : is_tiled ? 2 : 12;
  return operation.kind == Operation::Kind::store ? 2 * cycles : cycles;
}

/// Roughly the cycles for each element, going by the index arithmetic of one sample.
double cost(const Routine& routine, Traversal traversal) {
  constexpr double kCyclesToStartOperation = 20;
  const Strip strip = strip_at(routine, traversal, strip_count(routine, traversal) / 2);
  const int64_t lanes = traversal.is_along_columns() ? traversal.width : strip.lanes;
  const bool is_tiled = !traversal.is_along_columns() && lanes <= kTileLanes;
  std::vector<Line> lines = routine.lines.initial();
  double cycles = 0;
  for (int64_t done = 0, run = 0; done < lanes; done += run) {
    lines[LineCode::kRow] = {strip.first + done * traversal.row_step, traversal.row_step};
    lines[LineCode::kColumn] = traversal.is_along_columns() ? Line{done, 1} : Line{};
    run = routine.lines.enter_column(lines, routine.lines.enter_row(lines, lanes - done));
    for (const Operation& operation : routine.operations) {
      cycles += kCyclesToStartOperation;
      if (operation.position == LineCode::kZero) continue;
      if (routine.columns > 1 && !routine.lines.depends_on_column(operation.position)) continue;
      const int64_t step = lines[operation.position].step;
      cycles += static_cast<double>(run) * access_cycles(operation, step, is_tiled);
    }
  }
  return cycles / static_cast<double>(lanes);
}

}  // namespace

Traversal choose_traversal(const Routine& routine) {
  const int64_t widest = widest_run(routine);
  std::vector<Traversal> candidates;
  const auto consider = [&](int64_t row_step, int64_t width, int64_t length) {
    candidates.push_back({row_step, std::min(width, length), length});
  };
  consider(1, widest, routine.rows);
  if (routine.is_serial) return candidates[0];
  int64_t step = routine.rows;
  for (int64_t size : routine.row_shape) {
    if (size == 1) continue;
    step /= size;
    if (step > 1) consider(step, widest, routine.rows / step);
    consider(step, kTileLanes, size);
  }
  if (routine.columns > 1) consider(0, widest, routine.columns);

  std::vector<double> costs;
  costs.reserve(candidates.size());
  for (Traversal candidate : candidates) costs.push_back(cost(routine, candidate));
  return candidates[std::ranges::min_element(costs) - costs.begin()];
}

int64_t strip_count(const Routine& routine, Traversal traversal) {
  const auto [step, width, length] = traversal;
  return step == 0 ? routine.rows : (length + width - 1) / width * (routine.rows / length);
}

Strip strip_at(const Routine& routine, Traversal traversal, int64_t index) {
  const auto [step, width, length] = traversal;
  if (step == 0) return {index, 1};
  const int64_t abreast = routine.rows / length;
  const int64_t start = index / abreast * width, side = index % abreast;
  return {(side / step * length + start) * step + side % step, std::min(width, length - start)};
}

}  // namespace cupola::cpu
