#pragma once

// Pointwise, reduction and pooling kernels, printed from scalar programs.

#include <set>

#include "cuda/jit/kernel.h"
#include "fuse/program.h"

namespace cupola::cuda {

/// How a program's rows and columns are spread over threads.
struct Mapping {
  /// Whether the lanes of a thread take neighbouring columns, as suits a reduction over the last
  /// axis. If not, they take neighbouring rows.
  bool along_columns = false;
  int width = 1;  ///< Lanes a thread. They divide their axis, but in pointwise work or with edges.
  int team = 1;   ///< A block's threads that share a row's columns.
  int threads = 0;  ///< In a block. These three are powers of two.
  /// Whether blocks come in so many waves that registers are better spent on more of them at once
  /// than on loading early.
  bool is_streaming = false;
  /// Whether a block keeps its rows in shared memory between sweeps.
  bool stashes = false;
  int cluster = 1;  ///< Blocks that share the same rows.
  /// Whether neighbouring threads take neighbouring rows, though lanes go along columns. If those
  /// go along rows, each then has its own share of them.
  bool interleaves = false;
  /// For a transposition: a block takes a tile of this many elements across the last axes, by so
  /// many down `tiled_axis`, which some loads are contiguous along. 0 for no tile.
  int across = 0, down = 0;
  int tiled_axis = 0;
  /// Whether the kernel is long enough to give up overlapping its neighbours for a larger L1 cache,
  /// which bounds the loads in flight.
  bool prefers_cache = false;
  /// Whether rows of any length move in runs of `width`, but for their edges (see edges.h).
  bool has_edges = false;
  /// If not 0, lanes lie far apart along the rows' axes from this one on (see branches.h).
  int spread_axis = 0;

  /// The teams of a block.
  [[nodiscard]] int slots() const { return threads / team; }
  bool operator==(const Mapping&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Mapping, along_columns, width, team, threads, is_streaming,
                                   stashes, cluster, interleaves, across, down, tiled_axis,
                                   prefers_cache, has_edges, spread_axis)

/// The mappings worth trying, the likeliest first.
std::vector<Mapping> mappings(const Program& program, const Target& target, const Bindings& usual);

/// Its operands are the program's inputs and outputs, in those spaces. The inputs that are
/// `weights` may be read while the previous kernel still runs.
Step generate_step(const Program& program, const Mapping& mapping, Sources& sources,
                   const std::set<int>& weights = {});

}  // namespace cupola::cuda
