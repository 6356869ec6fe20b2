#include "cpu/interpreter/traversal.h"

#include <algorithm>

namespace cupola::cpu {
namespace {

/// The operations' arrays should stay in the first-level cache together.
int64_t widest_run(const Routine& routine) {
  constexpr int64_t kCacheBytes = 24 << 10, kFewest = 128, kMost = 1024;
  int64_t lane_bytes = 1;
  for (const Operation& operation : routine.operations) lane_bytes += size_of(operation.dtype);
  return std::clamp(kCacheBytes / lane_bytes / kFewest * kFewest, kFewest, kMost);
}

/// Roughly the cycles that a load or a store takes for each lane.
double access_cycles(const Operation& operation, int64_t step) {
  if (step == 0 || step == 1) return 0.25;
  const double cycles = std::abs(step) < 16 ? 1 : 4;
  return operation.kind == Operation::Kind::store ? 2 * cycles : cycles;
}

/// Roughly the cycles for each element, going by the index arithmetic of one sample.
double cost(const Routine& routine, Traversal traversal) {
  constexpr double kCyclesToStartOperation = 20;
  const Strip strip = strip_at(routine, traversal, strip_count(routine, traversal) / 2);
  const int64_t lanes = traversal.is_along_columns() ? traversal.width : strip.lanes;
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
      cycles += static_cast<double>(run) * access_cycles(operation, lines[operation.position].step);
    }
  }
  return cycles / static_cast<double>(lanes);
}

}  // namespace

Traversal choose_traversal(const Routine& routine) {
  const int64_t widest = widest_run(routine);
  const auto along_rows = [&](int64_t step) {
    return Traversal{step, std::min(widest, routine.rows / step)};
  };
  std::vector candidates{along_rows(1)};
  int64_t step = routine.rows;
  for (int64_t size : routine.row_shape) {
    step /= size;
    if (size > 1 && step > 1) candidates.push_back(along_rows(step));
  }
  if (routine.columns > 1) candidates.push_back({0, std::min(widest, routine.columns)});

  std::vector<double> costs;
  for (Traversal candidate : candidates) costs.push_back(cost(routine, candidate));
  return candidates[std::ranges::min_element(costs) - costs.begin()];
}

int64_t strip_count(const Routine& routine, Traversal traversal) {
  const auto [step, width] = traversal;
  if (traversal.is_along_columns()) return routine.rows;
  return (routine.rows / step + width - 1) / width * step;
}

Strip strip_at(const Routine& routine, Traversal traversal, int64_t index) {
  const auto [step, width] = traversal;
  if (traversal.is_along_columns()) return {index, 1};
  const int64_t start = index / step * width;
  return {start * step + index % step, std::min(width, routine.rows / step - start)};
}

}  // namespace cupola::cpu
