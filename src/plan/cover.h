#pragma once

// Which regions to run together: a shortest path through the runs that tactics offer to take.

#include <span>
#include <vector>

namespace cupola {

struct Run {
  int first, end;  ///< Regions.
  double microseconds;
};

/// For each run, how much longer than the shortest cover of the regions is the shortest one that
/// has it. `runs` ascend by their first region, and must hold a cover.
std::vector<double> detours(std::span<const Run> runs, int regions);

/// The places in `runs` of the shortest cover, in order.
std::vector<size_t> shortest_cover(std::span<const Run> runs, int regions);

}  // namespace cupola
