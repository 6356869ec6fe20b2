#pragma once

#include "ir/graph.h"

namespace cupola {

/// Runs a graph of constants on the CPU back end. The results own their memory.
std::vector<HostTensor> evaluate_constants(const Graph& graph, const HostTensors& weights);

/// Whether the only output of a graph of constants, a boolean, is true.
bool holds(const Graph& condition, const HostTensors& weights);

}  // namespace cupola
