#pragma once

// What the planner must know of kernels that another compiler made.

#include "plan/planner.h"

namespace cupola {

/// Throws UnsupportedError, which names the kernel, if the target cannot run one of the graph's.
void check_foreign_kernels(const Graph& graph, const Target& target);

/// Those of an engine's `binaries` that its graph names. Throws EngineFileError if one is missing.
Binaries foreign_code(const Graph& graph, const Binaries& binaries);

/// For timing on made-up data, with which such a kernel could reach any address, or never end.
void drop_foreign_steps(Variant& variant, const Binaries& supplied);

}  // namespace cupola
