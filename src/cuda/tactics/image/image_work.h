#pragma once

// What the tactics on images share: their operands, the tiles of their threads, and their
// estimates.

#include "cuda/jit/pixels.h"

namespace cupola::cuda {

/// One anchor on an image, with the `outputs` that follow from it. A run may also hold the region
/// that stores a view of its result, such as a model's channels-first output.
struct ImageWork {
  static std::optional<ImageWork> of(const Emitter& emitter, Value anchor, const Values& outputs);

  Value anchor;
  PixelAccess input, output;
};

/// As in kernels/image/pixels.cuh.
struct ThreadTile {
  static constexpr int kThreads = 128;  ///< In a block.

  int rows = 1, columns = 1, channels = 1, team = 1;
  int row_step = 1, column_step = 1;

  [[nodiscard]] int elements() const { return rows * columns * channels; }
  [[nodiscard]] Expr threads(const Shape& result) const;
  [[nodiscard]] std::vector<Constant> constants() const;

  /// The axis along which a thread's runs go, and how long they are if it takes `along` adjacent
  /// pixels, and `across` adjacent channels of each.
  struct Runs {
    Axis axis;
    int width;
  };
  [[nodiscard]] static Runs runs(const PixelAccess& access, int along, int across);
  [[nodiscard]] Runs stores(const PixelAccess& output) const;
  /// Defines the struct `name` that stores those runs, and returns it as an argument.
  std::string print_output(Instantiation& text, std::string_view name,
                           const PixelAccess& output) const;

  /// How many pieces of memory, of `bytes` each, one access of a warp touches, if its threads are
  /// `along` pixels and `across` channels apart.
  [[nodiscard]] double pieces(const PixelAccess& access, const Bindings& sizes, int along,
                              int across, int bytes) const;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ThreadTile, rows, columns, channels, team, row_step, column_step)

/// Adds a kernel whose body is `call`, with a thread for each tile of the result.
void launch_tiles(Instantiation text, const ThreadTile& tile, const PixelAccess& output,
                  int resident, bool prefers_cache, const std::string& call);

/// The counts of adjacent channels, up to `most`, that a thread could take.
std::vector<int> channel_counts(Expr channels, int most);
/// The teams worth trying, where a thread takes `channels` of them.
std::vector<int> teams_for(const ImageWork& work, int channels, const Bindings& usual);

/// What one thread does.
struct ThreadCounts {
  static constexpr double kAccess = 5;  ///< The instructions that address and make one access.

  double instructions = 0;
  double wavefronts = 0;  ///< The cycles that its warp takes of the L1 cache.
  double trips = 0;       ///< To memory, one after the other.

  /// Adds those of storing a tile.
  void store(const ThreadTile& tile, const PixelAccess& output, const Bindings& sizes);
};

/// The time of a kernel with so many `threads`, of which a multiprocessor holds `resident`.
double estimate(const Problem& problem, const ThreadCounts& counts, int64_t threads, int resident);
/// Whether the kernel is long enough that a larger L1 cache is worth more than overlap.
bool is_long(const Problem& problem);
/// The proposals with the lowest estimates.
std::vector<Proposal> likeliest(std::vector<Proposal> proposals, size_t most);

}  // namespace cupola::cuda
