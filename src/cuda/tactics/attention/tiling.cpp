#include "cuda/tactics/attention/tiling.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "cuda/jit/parts.h"
#include "cuda/tactics/attention/ranges.h"
#include "cuda/tactics/common/factors.h"
#include "ir/masking.h"

namespace cupola::cuda {
namespace {

using Form = AttentionTiling::Form;

constexpr int kChunkBytes = 16, kWarpgroupQueries = 64;
/// No GPU has the shared memory for a tile of wider heads.
constexpr int kLargestTensorCoreHead = 2048;
/// Up to this many keys, one more trip to memory costs more than skipping or splitting them saves.
constexpr int kFewKeys = 256;
/// Up to this many queries, the mask is small beside the keys that it may hide.
constexpr int kFewQueries = 16;
/// Beyond this many, the estimate of registers leaves too little for error.
constexpr int kMostRegisters = 232;
constexpr int kMostResident = 4;

int padded(int64_t size, int unit) { return static_cast<int>(tiles_over(size, unit) * unit); }

/// An attention at its usual sizes.
struct Sizes {
  Sizes(const Graph& graph, const Node& node, const MaskLayouts& layouts, const Bindings& usual)
      : dtype(node.type.dtype), is_causal(node.integer("causal") != 0), masks(layouts) {
    const Ints query = evaluate(graph[node.operands[0]].type.shape, usual);
    const Ints value = evaluate(graph[node.operands[2]].type.shape, usual);
    const Shape& key = graph[node.operands[1]].type.shape;
    const Expr group = node.type.shape[2] / key[2];
    if (group.is_constant() && group.value() > 1 && query[1] < kWarpgroupQueries) {
      packed = static_cast<int>(group.value());
    }
    sequences = query[0] * query[2];
    queries = query[1];
    keys = is_causal ? std::min(value[1], queries) : value[1];
    depth = static_cast<int>(query[3]);
    width = value[3];
    const Masking masking = Masking::of(graph, node);
    skips = masking.mask && masking.fill == -INFINITY && queries <= kFewQueries && keys > kFewKeys;
    if (const int64_t chunk = chunk_of(dtype); depth % chunk != 0 || width % chunk != 0) {
      const int64_t tokens = sequences * queries + value[0] * value[1] * value[2];
      padded_bytes = static_cast<double>(tokens * (depth + width) * size_of(dtype));
    }
  }

  [[nodiscard]] int64_t tiles(const AttentionTiling& t) const {
    return sequences / t.packed * tiles_over(queries * t.packed, t.queries) *
           tiles_over(width, t.columns) * t.split;
  }

  DType dtype;
  bool is_causal;
  MaskLayouts masks;
  int64_t sequences, queries, keys, width;
  int depth, packed = 1;
  bool skips, ranged = false;
  double padded_bytes =
      0;  ///< Roughly what is copied for tensor cores, if heads are not whole chunks.
};

bool suits_tensor_cores(const Node& node, const Sizes& sizes, const Target& target) {
  const auto suits = [](int64_t head) { return 0 < head && head <= kLargestTensorCoreHead; };
  return atom_for(node) && has_atom(target, sizes.dtype) && suits(sizes.depth) &&
         suits(sizes.width);
}

/// Ways to cut the result's columns into even parts. Each part computes the scores again, but has
/// fewer values to load and fewer sums to hold.
std::set<int> column_choices(const Sizes& sizes, int unit) {
  const int64_t width = std::max<int64_t>(sizes.width, 1);
  std::set<int> choices;
  for (int most : {32, 64, 128, 256}) {
    choices.insert(padded(tiles_over(width, tiles_over(width, most)), unit));
  }
  return choices;
}

std::vector<AttentionTiling> fma_tilings(const Sizes& sizes) {
  const int most = sizes.dtype == DType::f64 ? 32 : 64;
  const int64_t depth = std::max<int64_t>(sizes.depth, 1);
  std::vector<AttentionTiling> tilings;
  for (int queries : {8, 16, 32, 64}) {
    for (int columns : column_choices(sizes, 32)) {
      tilings.push_back({.form = Form::fma,
                         .queries = queries,
                         .keys = 64,
                         .columns = columns,
                         .query_warps = 4,
                         .depth_step = padded(tiles_over(depth, tiles_over(depth, most)), 8),
                         .packed = sizes.packed,
                         .skips = sizes.skips});
    }
  }
  return tilings;
}

std::vector<AttentionTiling> mma_tilings(const Sizes& sizes) {
  struct Warps {
    int queries, query_warps, key_warps;
  };
  constexpr Warps kGrids[] = {{16, 1, 4}, {16, 1, 8}, {32, 2, 2},  {32, 2, 4},
                              {64, 4, 1}, {64, 4, 2}, {128, 8, 1}, {128, 4, 1}};
  std::vector<AttentionTiling> tilings;
  for (const auto& [queries, query_warps, key_warps] : kGrids) {
    if (queries > 16 && queries >= 2 * sizes.queries * sizes.packed) continue;
    for (int warp_keys : {16, 32, 48, 64, 96, 128}) {
      if (sizes.skips && warp_keys * key_warps > kFewKeys) break;
      for (int columns : column_choices(sizes, 16)) {
        tilings.push_back({.form = Form::mma,
                           .queries = queries,
                           .keys = warp_keys * key_warps,
                           .columns = columns,
                           .query_warps = query_warps,
                           .key_warps = key_warps,
                           .packed = sizes.packed,
                           .skips = sizes.skips});
      }
    }
  }
  return tilings;
}

/// Each has as many buffers as fit, those for keys and values first.
std::vector<AttentionTiling> wgmma_tilings(const Sizes& sizes, const Target& target) {
  constexpr std::pair<int, int> kSlots[] = {{3, 3}, {2, 3}, {2, 2}, {1, 2}};
  std::set<int> key_choices;
  for (int most : {32, 48, 64, 96, 128, 208}) {
    if (most < 64 && sizes.depth <= 256) continue;
    const int64_t keys = std::max<int64_t>(sizes.keys, 1);
    key_choices.insert(padded(tiles_over(keys, tiles_over(keys, most)), 16));
  }
  std::vector<AttentionTiling> tilings;
  for (int warpgroups : {1, 2, 3}) {
    for (int keys : key_choices) {
      for (int columns : column_choices(sizes, 16)) {
        AttentionTiling t{Form::wgmma, warpgroups * kWarpgroupQueries, keys, columns,
                          4 * warpgroups};
        for (const auto& slots : kSlots) {
          std::tie(t.query_slots, t.slots) = slots;
          if (t.shared(sizes.dtype, sizes.depth).bytes() > target.shared_bytes) continue;
          tilings.push_back(t);
          break;
        }
      }
    }
  }
  return tilings;
}

/// What a thread holds of the mask and the bias, for this many scores in `rows` rows.
int mask_registers(const MaskLayouts& masks, int packed, int scores, int rows) {
  const auto registers = [&](const MaskLayout& mask) {
    return (mask.varies(packed) ? scores : scores / rows) / mask.run * ((mask.bytes + 3) / 4);
  };
  return registers(masks.mask) + registers(masks.bias);
}

/// Roughly the instructions that a mask or a bias adds for each score.
double mask_instructions(const MaskLayout& mask, int packed) {
  return mask.varies(packed) ? 6. / mask.run : std::min(mask.bytes, 1) / 2.;
}

/// An upper estimate for one thread: its scores and sums, and what is in flight around them.
int registers(const AttentionTiling& tiling, const Sizes& sizes, const Target& target) {
  const int scores = tiling.queries * tiling.keys / tiling.threads();
  const int sums = tiling.queries * tiling.columns * tiling.key_warps / tiling.threads();
  const int words = sizes.dtype == DType::f64 ? 2 : 1;
  const int warp_queries = tiling.queries / tiling.query_warps;
  const int others = tiling.form == Form::mma ? 44 + warp_queries : 112;
  const bool holds_copies = tiling.form == Form::mma && !hardware_of(target).has.cp_async;
  const int copies =
      holds_copies ? tiling.keys * std::max(sizes.depth, tiling.columns) / 2 / tiling.threads() : 0;
  return (scores + sums) * words + copies +
         mask_registers(sizes.masks, tiling.packed, scores, std::max(warp_queries / 8, 1)) + others;
}

/// Whether a block fits. If so, this settles how many share a multiprocessor.
bool fit(AttentionTiling& t, const Sizes& sizes, const Target& target) {
  constexpr int kThreadRegisters = 255, kRegisterFile = 65536;
  if (t.form == Form::wgmma) {
    const int held = t.keys * 3 / 4 + t.columns / 2 + mask_registers(sizes.masks, 1, t.keys / 2, 2);
    return held + 32 <= std::min(t.roles().registers(), kMostRegisters) &&
           Footprint{t.threads(), 0}.admits_wgmma(std::max(t.keys, t.columns));
  }
  const int shared_bytes = t.shared(sizes.dtype, sizes.depth).bytes(),
            needed = registers(t, sizes, target);
  if (shared_bytes > target.shared_bytes || needed > kThreadRegisters) return false;
  // A thread of the mma form copies one column of chunks.
  if (t.form == Form::mma && padded(sizes.depth, 16) > t.threads() * chunk_of(sizes.dtype)) {
    return false;
  }
  const int64_t queued =
      std::max<int64_t>(tiles_over(sizes.tiles(t), std::max(target.multiprocessors, 1)), 1);
  t.resident_blocks =
      static_cast<int>(std::min<int64_t>({queued, kMostResident, target.shared_bytes / shared_bytes,
                                          kRegisterFile / (t.threads() * needed)}));
  return true;
}

/// With wgmma a tile is one warpgroup's, and otherwise a block's.
Counts counts_of(const AttentionTiling& t, const Sizes& sizes) {
  // Causal tiles see about half the keys.
  const int64_t rows = std::max<int64_t>(tiles_over(sizes.queries * t.packed, t.queries), 1);
  const int64_t all = std::max<int64_t>(tiles_over(sizes.keys, int64_t{t.keys} * t.split), 1);
  double steps = 0;
  for (int64_t row = 1; row <= rows; ++row) {
    const int64_t so_far = tiles_over(row * t.queries, int64_t{t.packed} * t.keys * t.split);
    const int64_t seen = sizes.is_causal ? std::min(all, so_far) : all;
    steps += static_cast<double>(seen) / static_cast<double>(rows);
  }

  const bool is_wgmma = t.form == Form::wgmma, is_fma = t.form == Form::fma;
  const int teams = is_wgmma ? t.roles().warpgroups : 1,
            warps = t.query_warps * t.key_warps / teams;
  const double queries = 1. * t.queries / teams, bytes = SharedType::of(sizes.dtype).bytes;
  const double depth = padded(sizes.depth, 16), scores = steps * queries * t.keys;
  const double key_bytes = steps * t.keys * (depth + t.columns) * bytes,
               query_bytes = queries * depth * bytes;
  const double each_score = (is_fma ? 20 : 5) + mask_instructions(sizes.masks.mask, t.packed) +
                            mask_instructions(sizes.masks.bias, t.packed);
  const double loading = is_wgmma ? 0 : key_bytes / (is_fma ? bytes / 4 : 4);
  const double sums = queries * t.columns * t.key_warps;
  const int64_t partials =
      t.split > 1 ? sizes.sequences * sizes.queries * sizes.width * t.split : 0;
  return {.kernel = is_wgmma ? "attention/wgmma"
                    : is_fma ? "attention/fma"
                             : "attention/mma",
          .footprint = {t.threads(), t.shared(sizes.dtype, sizes.depth).bytes()},
          .tiles = sizes.tiles(t) * teams,
          .tiles_a_block = teams,
          .at_once = teams * t.resident_blocks,
          .warps = warps,
          .longest = static_cast<double>(all) / steps,
          .flops = 2 * scores * (depth + t.columns),
          .rate = !is_fma                     ? atom_for(sizes.dtype)->rate
                  : sizes.dtype == DType::f64 ? &Rates::f64
                                              : &Rates::f32,
          .shared_bytes =
              key_bytes * (is_wgmma ? 1 : t.query_warps) + steps * query_bytes * t.key_warps,
          .instructions = (scores * each_score + loading + steps * sums / 4) / (32 * warps),
          .overlaps = teams * t.resident_blocks > 1,
          .input_bytes = key_bytes / teams + query_bytes,
          .steps = steps,
          .barriers = steps,
          .refills = is_wgmma ? steps / t.slots : 0,
          .blocking_loads = is_fma ? steps * (1 + depth / t.depth_step) : 0,
          .results = queries * t.columns,
          .partial_sums = t.form == Form::mma ? sums : 0,
          .copied_bytes = 4. * static_cast<double>(partials) + (is_fma ? 0 : sizes.padded_bytes)};
}

/// The tilings with their keys so split that each multiprocessor has `blocks`, as one fewer would
/// not have. The cost model cannot tell how many it takes to keep the memory busy.
std::vector<AttentionTiling> split_keys(const std::vector<AttentionTiling>& tilings, int blocks,
                                        const Sizes& sizes, const Target& target) {
  constexpr int64_t kLargestSplit = 288;
  std::vector<AttentionTiling> splits;
  for (AttentionTiling t : tilings) {
    const auto split_for = [&, tiles = std::max<int64_t>(sizes.tiles(t), 1)](int64_t each) {
      return static_cast<int>(std::min(
          {each * target.multiprocessors / tiles, tiles_over(sizes.keys, t.keys), kLargestSplit}));
    };
    t.split = split_for(blocks);
    // A little of a cache is then shared among more blocks.
    const bool is_fine = !t.skips || t.keys <= kFewKeys / 2;
    if (t.split > std::max(split_for(blocks - 1), 1) && is_fine && fit(t, sizes, target) &&
        t.resident_blocks >= blocks) {
      splits.push_back(t);
    }
  }
  return splits;
}

/// Appends the `count` most promising. As the model is rough, few may have the same grid of warps.
void shortlist(const std::vector<AttentionTiling>& tilings, size_t count, const Sizes& sizes,
               const CostModel& cost, std::vector<Proposal>& proposals) {
  constexpr size_t kMostAlike = 2;
  std::vector<std::pair<AttentionTiling, Estimate>> candidates;
  for (AttentionTiling tiling : tilings) {
    tiling.ranged = sizes.ranged;
    if (fit(tiling, sizes, cost.target()))
      candidates.emplace_back(tiling, cost.estimate(counts_of(tiling, sizes)));
  }
  std::ranges::stable_sort(candidates, {},
                           [](const auto& each) { return each.second.microseconds; });
  std::multiset<std::tuple<int, int, int>> grids;
  for (const auto& [tiling, estimate] : candidates) {
    const std::tuple grid{tiling.queries, tiling.query_warps, tiling.key_warps};
    if (grids.size() == count || grids.count(grid) == kMostAlike) continue;
    grids.insert(grid);
    proposals.push_back(estimate.propose(tiling));
  }
}

}  // namespace

SharedLayout AttentionTiling::shared(DType dtype, int depth) const {
  using Type = SharedType;
  if (form == Form::wgmma) {
    const auto panels = [](int length) { return padded(length, kPanelColumns) / kPanelColumns; };
    return {{{"queries", Type::stage(queries), query_slots, panels(depth)},
             {"keys", Type::stage(keys), slots, panels(depth)},
             {"values", Type::stage(keys), slots, panels(columns)},
             {"panels", Type::stage(16), query_warps},
             {"query_ring", Type::ring(query_slots)},
             {"key_ring", Type::ring(slots)},
             {"value_ring", Type::ring(slots)}}};
  }
  // Rows are padded to spread them over the banks.
  const Type real = Type::of(compute_type(dtype));
  const SharedArray shown{"shown", {"u32", 4}, skips ? threads() / 32 : 0};
  if (form == Form::fma) {
    const int chunk = kChunkBytes / real.bytes;
    const SharedArrays factors{{"queries", real, queries, depth_step + chunk},
                               {"keys", real, keys, depth_step + chunk}};
    return {{SharedArray{"weights", real, queries, keys + chunk}, shown},
            factors,
            {SharedArray{"values", real, keys, columns}}};
  }
  depth = padded(depth, atom_for(dtype)->depth);
  const SharedArrays operands{{"queries", Type::tile(dtype, queries, depth)},
                              {"keys", Type::tile(dtype, keys, depth)},
                              {"values", Type::tile(dtype, keys, columns)}};
  const SharedArrays merged{{"sums", real, key_warps, queries, columns + 8},
                            {"peaks", real, key_warps, queries},
                            {"totals", real, key_warps, queries}};
  return {{shown}, operands, merged};
}

std::vector<Proposal> propose_tilings(const Problem& problem, const Node& node,
                                      const MaskLayouts& masks) {
  const Graph& graph = problem.region.graph;
  const Target& target = problem.target;
  Sizes sizes(graph, node, masks, problem.usual);
  sizes.ranged = sizes.queries >= kWarpgroupQueries && suits_ranges(problem, node, masks.mask);
  sizes.is_causal |= sizes.ranged && Masking::of(graph, node).hides_future;
  const bool tensor_cores = suits_tensor_cores(node, sizes, target);
  // TMA needs a tensor to read, unless there is nothing to compute.
  const Expr keys = graph[node.operands[1]].type.shape[1];
  const bool has_keys = is_less(0, keys) || keys == node.type.shape[1];

  const CostModel cost(problem);
  std::vector<Proposal> proposals;
  shortlist(fma_tilings(sizes), tensor_cores ? 1 : 3, sizes, cost, proposals);
  if (tensor_cores) shortlist(mma_tilings(sizes), 6, sizes, cost, proposals);
  if (sizes.keys > kFewKeys && sizes.width > 0) {
    const bool has_mma = proposals.back().config.at("form") == "mma";
    const std::vector whole = has_mma ? mma_tilings(sizes) : fma_tilings(sizes);
    for (int blocks = 1; blocks <= kMostResident; ++blocks)
      shortlist(split_keys(whole, blocks, sizes, target), 2, sizes, cost, proposals);
  }
  if (tensor_cores && hardware_of(target).has.wgmma && atom_for(node)->transposes && has_keys &&
      sizes.width % 4 == 0 && !sizes.skips) {
    shortlist(wgmma_tilings(sizes, target), 4, sizes, cost, proposals);
  }
  // These kernels are slow to compile. The first stays, as the others are checked against it.
  const double hopeless = 2 * std::ranges::min(proposals, {}, &Proposal::microseconds).microseconds;
  proposals.erase(
      std::remove_if(proposals.begin() + 1, proposals.end(),
                     [&](const Proposal& each) { return each.microseconds > hopeless; }),
      proposals.end());
  return proposals;
}

}  // namespace cupola::cuda
