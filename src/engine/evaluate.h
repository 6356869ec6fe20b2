#pragma once

#include <set>

#include "ir/graph.h"

namespace cupola {

/// Runs a graph of constants on the CPU back end. The results own their memory. One that is
/// just a weight named in `shared` shares that weight's. If the weights are too large for memory,
/// the results are made a few at a time, and spill.
std::vector<HostTensor> evaluate_constants(const Graph& graph, const HostTensors& weights,
                                           const std::set<std::string>& shared = {});

/// Whether the only output of a graph of constants, a boolean, is true.
bool holds(const Graph& condition, const HostTensors& weights);

}  // namespace cupola
