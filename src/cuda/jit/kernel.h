#pragma once

#include <array>

#include "cuda/driver/persistent_grid.h"
#include "cuda/driver/tensor_map.h"
#include "plan/tactic.h"

namespace cupola::cuda {

/// One of our own kernels, and how to launch it.
///
/// `source` may include any file of src/cuda/kernels by its path there. It defines
/// `extern "C" __global__ void kernel(...)`, which takes a pointer for each operand, an
/// i64 for each size, and then the tensor maps. Device code spells a dtype as the IR does.
/// The launch may overlap the previous kernel, so every thread calls
/// wait_for_previous_kernel() before it reads anything but weights, writes, or exits.
struct Kernel {
  std::string source;
  std::vector<Operand> operands;
  Shape sizes = {};
  std::array<Expr, 3> grid = {1, 1, 1};  ///< If any is zero, nothing is launched.
  int threads = 0;
  int shared_bytes = 0;  ///< Dynamic.
  int cluster = 1;       ///< Blocks along x.
  std::vector<TensorMap> maps = {};
  /// If it is set, the GPU that loads the kernel works out the grid's first size again.
  std::optional<PersistentGrid> persistent = {};
  /// Whether it gives up overlapping its neighbours for a larger L1 cache.
  bool prefers_cache = false;
  /// Its blocks wait for each other, so the GPU starts them only when it has room for them all.
  /// It must be persistent, and have no clusters.
  bool is_cooperative = false;
};

/// Puts `source` into `sources`, and returns the name that a step knows its code by.
std::string add_source(std::string source, Sources& sources);

/// The step that launches `kernel`, whose source goes into `sources`.
Step to_step(Kernel kernel, Sources& sources);

}  // namespace cupola::cuda
