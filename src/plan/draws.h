#pragma once

// What made-up data a trial gives each input.

#include <random>

#include "fuse/region.h"

namespace cupola {

/// Elements are spread evenly from `low` to `high`. Booleans are mostly true, whatever these are.
struct Draw {
  double low = -1, high = 1;
  bool is_index = false;
  int64_t ascent = 0;  ///< If it is positive, they rise evenly through each run of this many.
};

/// One for each input. An integer that goes into an index covers the axis that it picks from, and
/// one that goes into the offsets of bags rises through their ids. Rows that are searched rise too.
std::vector<Draw> draws_for(const Graph& graph, const Bindings& sizes);
/// The same, with weights scaled as a network's are, so that sums stay near 1.
std::vector<Draw> draws_for(const Region& region, const Bindings& sizes);

std::string random_bytes(DType dtype, int64_t count, const Draw& draw, std::minstd_rand& generator);

}  // namespace cupola
