#include "plan/cover.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"

namespace cupola {
namespace {

/// The least time from each region to the end.
std::vector<double> times_left(std::span<const Run> runs, int regions) {
  std::vector<double> left(regions + 1, INFINITY);
  left[regions] = 0;
  for (auto run = runs.rbegin(); run != runs.rend(); ++run)
    left[run->first] = std::min(left[run->first], run->microseconds + left[run->end]);
  require(std::isfinite(left[0]), "no tactic takes some region");
  return left;
}

}  // namespace

std::vector<double> detours(std::span<const Run> runs, int regions) {
  const std::vector<double> left = times_left(runs, regions);
  std::vector<double> spent(regions + 1, INFINITY), extra;
  spent[0] = 0;
  for (const auto& [first, end, microseconds] : runs) {
    spent[end] = std::min(spent[end], spent[first] + microseconds);
    extra.push_back(spent[first] + microseconds + left[end] - left[0]);
  }
  return extra;
}

std::vector<size_t> shortest_cover(std::span<const Run> runs, int regions) {
  const std::vector<double> left = times_left(runs, regions);
  std::vector<size_t> cover;
  int reached = 0;
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto& [first, end, microseconds] = runs[i];
    if (first != reached || microseconds + left[end] > left[first]) continue;
    cover.push_back(i);
    reached = end;
  }
  return cover;
}

}  // namespace cupola
