#include "cuda/tactics/attention_tiling.h"

#include <algorithm>
#include <set>
#include <tuple>

namespace cupola::cuda {
namespace {

constexpr int kLargestTensorCoreHead = 256;
constexpr size_t kTensorCoreProposals = 6, kPlainProposals = 3;

int64_t tiles_of(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }
int padded(int64_t size, int unit) { return static_cast<int>(tiles_of(size, unit) * unit); }

/// An attention at its usual sizes.
struct Sizes {
  Sizes(const Graph& graph, const Node& node, const Bindings& usual)
      : dtype(node.type.dtype),
        is_causal(node.integer("causal") != 0),
        has_mask(node.operands.size() == 4) {
    const Ints query = evaluate(graph[node.operands[0]].type.shape, usual);
    const Ints value = evaluate(graph[node.operands[2]].type.shape, usual);
    sequences = query[0] * query[2];
    queries = query[1];
    keys = is_causal ? std::min(value[1], queries) : value[1];
    depth = query[3];
    width = value[3];
  }

  DType dtype;
  bool is_causal, has_mask;
  int64_t sequences, queries, keys, depth, width;
};

bool suits_tensor_cores(const Node& node, const Sizes& sizes, const Target& target) {
  const auto suits = [&](int64_t head) {
    return 0 < head && head <= kLargestTensorCoreHead &&
           head * size_of(sizes.dtype) % kChunkBytes == 0;
  };
  const bool is_tf32 = sizes.dtype == DType::f32 && node.integer("tf32") != 0;
  return target.capability() >= 80 && (is_half(sizes.dtype) || is_tf32) && suits(sizes.depth) &&
         suits(sizes.width);
}

/// Ways to cut the result's columns into even parts. Each part computes the scores again, but has
/// fewer values to load and fewer sums to hold.
std::set<int> column_choices(const Sizes& sizes, int unit) {
  const int64_t width = std::max<int64_t>(sizes.width, 1);
  std::set<int> choices;
  for (int most : {32, 64, 128, 256}) {
    choices.insert(padded(tiles_of(width, tiles_of(width, most)), unit));
  }
  return choices;
}

std::vector<AttentionTiling> plain_tilings(const Sizes& sizes) {
  const int most = sizes.dtype == DType::f64 ? 32 : 64;
  const int64_t depth = std::max<int64_t>(sizes.depth, 1);
  std::vector<AttentionTiling> tilings;
  for (int queries : {8, 16, 32, 64}) {
    for (int columns : column_choices(sizes, 32)) {
      tilings.push_back({.tensor_cores = false,
                         .queries = queries,
                         .keys = 64,
                         .columns = columns,
                         .query_warps = 4,
                         .depth_step = padded(tiles_of(depth, tiles_of(depth, most)), 8)});
    }
  }
  return tilings;
}

std::vector<AttentionTiling> tensor_core_tilings(const Sizes& sizes) {
  struct Warps {
    int queries, query_warps, key_warps;
  };
  constexpr Warps kGrids[] = {{16, 1, 4}, {16, 1, 8}, {32, 2, 2},  {32, 2, 4},
                              {64, 4, 1}, {64, 4, 2}, {128, 8, 1}, {128, 4, 1}};
  std::vector<AttentionTiling> tilings;
  for (const auto& [queries, query_warps, key_warps] : kGrids) {
    for (int warp_keys : {16, 32, 48, 64, 128}) {
      for (int columns : column_choices(sizes, 16)) {
        tilings.push_back({.tensor_cores = true,
                           .queries = queries,
                           .keys = warp_keys * key_warps,
                           .columns = columns,
                           .query_warps = query_warps,
                           .key_warps = key_warps});
      }
    }
  }
  return tilings;
}

/// An upper estimate for one thread: its scores and sums, and what is in flight around them.
int registers(const AttentionTiling& tiling, const Sizes& sizes) {
  const int scores = tiling.queries * tiling.keys / tiling.threads();
  const int sums = tiling.queries * tiling.columns * tiling.key_warps / tiling.threads();
  const int words = sizes.dtype == DType::f64 ? 2 : 1;
  const int warp_queries = tiling.queries / tiling.query_warps;
  const int others = tiling.tensor_cores ? 48 + warp_queries : 112;
  return (scores + sums + (sizes.has_mask ? scores / 2 : 0)) * words + others;
}

/// The cycles of a multiprocessor that one block takes up for one tile of keys.
double cycles_a_tile(const AttentionTiling& tiling, const Sizes& sizes) {
  const auto depth = static_cast<double>(sizes.depth);
  const auto bytes = static_cast<double>(size_of(sizes.dtype));
  const double scores = tiling.queries * tiling.keys;
  const double multiply_adds = scores * (depth + tiling.columns);
  const double tile_bytes = tiling.keys * (depth + tiling.columns) * bytes;
  const double query_bytes = tiling.queries * depth * bytes;
  if (!tiling.tensor_cores) {
    const double rate = sizes.dtype == DType::f64 ? 32 : 96;
    return multiply_adds / rate + scores / 6 + (tile_bytes + query_bytes) / bytes / 6;
  }
  const double softmax = (6 * scores + tiling.queries * tiling.columns * tiling.key_warps) / 128;
  const double shared_reads = tile_bytes * tiling.query_warps + query_bytes * tiling.key_warps;
  return multiply_adds * bytes / 3200 + softmax + shared_reads / 256 + tile_bytes / 64;
}

struct Candidate {
  AttentionTiling tiling;
  double microseconds;
};

/// Settles how many blocks share a multiprocessor, and models the time: the work of the busiest
/// one, and the trips to memory that nothing hides. None if a block does not fit.
std::optional<Candidate> assess(AttentionTiling tiling, const Sizes& sizes, const Target& target) {
  constexpr int kThreadRegisters = 255, kRegisterFile = 65536, kMostResident = 4;
  constexpr double kCyclesAMicrosecond = 1700, kBlockLatency = 600, kTileLatency = 400;
  const int shared_bytes = tiling.shared_bytes(sizes.dtype, sizes.depth);
  const int thread_registers = registers(tiling, sizes);
  if (shared_bytes > target.shared_bytes || thread_registers > kThreadRegisters) return {};

  const int64_t blocks = sizes.sequences * tiles_of(sizes.queries, tiling.queries) *
                         tiles_of(sizes.width, tiling.columns);
  const int multiprocessors = std::max(target.multiprocessors, 1);
  const int64_t turns = std::max<int64_t>(tiles_of(blocks, multiprocessors), 1);
  tiling.resident_blocks =
      static_cast<int>(std::min<int64_t>({turns, kMostResident, target.shared_bytes / shared_bytes,
                                          kRegisterFile / (tiling.threads() * thread_registers)}));

  // Causal blocks see half the keys on average, which counts once long and short ones take turns.
  const int64_t keys = sizes.is_causal && turns > 1
                           ? std::min(sizes.keys, (sizes.keys + tiling.queries) / 2)
                           : sizes.keys;
  const auto tiles = static_cast<double>(tiles_of(keys, tiling.keys));
  const double query_cycles =
      static_cast<double>(tiling.queries * sizes.depth * size_of(sizes.dtype)) / 64;
  const double result_cycles = tiling.queries * tiling.columns * (tiling.key_warps + 0.5) / 16;
  const double stalls = 1 + 32.0 / (tiling.threads() * tiling.resident_blocks);  // With few warps.
  const double busy = tiles * cycles_a_tile(tiling, sizes) * stalls + query_cycles + result_cycles;
  const double idle = kBlockLatency + tiles * kTileLatency * (tiling.tensor_cores ? 1 : 4);
  const double cycles = static_cast<double>(turns) * busy +
                        static_cast<double>(tiles_of(turns, tiling.resident_blocks)) * idle;
  return Candidate{tiling, kLaunchMicroseconds + cycles / kCyclesAMicrosecond};
}

/// Appends the `count` most promising. As the model is rough, few may have the same grid of warps.
void shortlist(const std::vector<AttentionTiling>& tilings, size_t count, const Sizes& sizes,
               const Target& target, std::vector<Proposal>& proposals) {
  constexpr size_t kMostAlike = 2;
  std::vector<Candidate> candidates;
  for (const AttentionTiling& tiling : tilings) {
    if (const auto candidate = assess(tiling, sizes, target)) candidates.push_back(*candidate);
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::microseconds);
  std::multiset<std::tuple<int, int, int>> grids;
  for (const auto& [tiling, microseconds] : candidates) {
    const std::tuple grid{tiling.queries, tiling.query_warps, tiling.key_warps};
    if (grids.size() == count || grids.count(grid) == kMostAlike) continue;
    grids.insert(grid);
    proposals.push_back({tiling, microseconds});
  }
}

}  // namespace

int AttentionTiling::shared_bytes(DType dtype, int64_t depth) const {
  const auto bytes = static_cast<int>(size_of(tensor_cores ? dtype : compute_type(dtype)));
  const auto tile = [&](int rows, int length) { return rows * (length * bytes + kChunkBytes); };
  if (!tensor_cores) {
    return std::max(tile(queries + keys, depth_step), keys * columns * bytes) + tile(queries, keys);
  }
  const int operands =
      tile(queries + keys, padded(depth, 2 * kChunkBytes / bytes)) + tile(keys, columns);
  const int padded_sums = columns + 8, peak_and_total = 2;
  return std::max(operands, key_warps * queries * (padded_sums + peak_and_total) * 4);
}

std::vector<Proposal> propose_attention(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::attention);
  if (!anchor) return {};
  const Node& node = problem.region.graph[*anchor];
  const Sizes sizes(problem.region.graph, node, problem.usual);
  const bool tensor_cores = suits_tensor_cores(node, sizes, problem.target);

  std::vector<Proposal> proposals;
  shortlist(plain_tilings(sizes), tensor_cores ? 1 : kPlainProposals, sizes, problem.target,
            proposals);
  if (tensor_cores) {
    shortlist(tensor_core_tilings(sizes), kTensorCoreProposals, sizes, problem.target, proposals);
  }
  return proposals;
}

}  // namespace cupola::cuda
