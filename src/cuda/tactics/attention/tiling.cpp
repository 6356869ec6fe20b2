#include "cuda/tactics/attention/tiling.h"

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>

#include "cuda/tactics/attention/sizes.h"

namespace cupola::cuda {
namespace {

using Form = AttentionTiling::Form;
using Sizes = AttentionSizes;

/// No GPU has the shared memory for a tile of wider heads.
constexpr int kLargestTensorCoreHead = 2048;
constexpr int kChunkBytes = 16;
constexpr int64_t kLongGrowth = 4;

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
    choices.insert(whole_units(tiles_over(width, tiles_over(width, most)), unit));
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
                         .depth_step = whole_units(tiles_over(depth, tiles_over(depth, most)), 8),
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
    // A warp that rounds its weights must see all of a row's keys.
    const int fewest = sizes.rounds_weights ? 64 : 16;
    if (sizes.rounds_weights && key_warps > 1) continue;
    if (queries > fewest && queries >= 2 * sizes.queries * sizes.packed) continue;
    for (int warp_keys : {16, 32, 48, 64, 96, 128}) {
      if (sizes.skips && warp_keys * key_warps > Sizes::kFewKeys) break;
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

/// Those of few queries, with rings of tiles.
std::vector<AttentionTiling> ring_tilings(const Sizes& sizes, const Target& target) {
  std::vector<AttentionTiling> rings;
  if (!sizes.streams_keys() || !hardware_of(target).has.cp_async) return rings;
  for (AttentionTiling t : mma_tilings(sizes)) {
    if (t.query_warps > 1 || t.keys > Sizes::kFewKeys / 2 || t.columns < sizes.width) continue;
    t.stages = t.keys * (sizes.depth + t.columns) > 8192 ? 3 : 4;
    rings.push_back(t);
  }
  return rings;
}

/// Each has as many buffers as fit, those for keys and values first.
std::vector<AttentionTiling> wgmma_tilings(const Sizes& sizes, const Target& target) {
  constexpr std::pair<int, int> kSlots[] = {{3, 3}, {2, 3}, {2, 2}, {1, 2}};
  std::set<int> key_choices;
  for (int most : {32, 48, 64, 96, 128, 208}) {
    if (most < 64 && sizes.depth <= 256) continue;
    const int64_t keys = std::max<int64_t>(sizes.keys, 1);
    key_choices.insert(whole_units(tiles_over(keys, tiles_over(keys, most)), 16));
  }
  std::vector<AttentionTiling> tilings;
  for (int warpgroups : {1, 2, 3, 4}) {
    for (int keys : key_choices) {
      for (int columns : column_choices(sizes, 16)) {
        AttentionTiling t{Form::wgmma, warpgroups * Sizes::kWarpgroupQueries, keys, columns,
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

/// The tilings with their keys so split that each multiprocessor has `blocks`, as one fewer would
/// not have. The cost model cannot tell how many it takes to keep the memory busy.
std::vector<AttentionTiling> split_keys(const std::vector<AttentionTiling>& tilings, int blocks,
                                        const Sizes& sizes, const Target& target) {
  constexpr int64_t kLargestSplit = 288;
  std::vector<AttentionTiling> splits;
  for (AttentionTiling t : tilings) {
    const auto split_for = [&, tiles = std::max<int64_t>(sizes.tiles(t), 1)](int64_t each) {
      return static_cast<int>(std::min({each * target.multiprocessors / tiles,
                                        tiles_over(sizes.most_keys, t.keys), kLargestSplit}));
    };
    t.split = split_for(blocks);
    // A little of a cache is then shared among more blocks.
    const bool is_fine = !t.skips || t.keys <= Sizes::kFewKeys / 2;
    if (t.split > std::max(split_for(blocks - 1), 1) && is_fine && sizes.fit(t, target) &&
        t.resident_blocks >= blocks) {
      splits.push_back(t);
    }
  }
  return splits;
}

/// Leaves the rings that do least for each key, if they give a multiprocessor enough warps to hide
/// that.
void keep_widest(std::vector<AttentionTiling>& rings, int blocks) {
  constexpr int kEnoughWarps = 8;
  if (rings.empty()) return;
  const int widest = std::ranges::max(rings, {}, &AttentionTiling::keys).keys;
  const int most = std::ranges::max(rings, {}, &AttentionTiling::key_warps).key_warps;
  const int warps = std::min(kEnoughWarps / blocks, most);
  std::erase_if(rings,
                [&](const AttentionTiling& t) { return t.keys < widest || t.key_warps < warps; });
}

/// The `rings` with their keys split among the blocks of a cluster. Its size is the same in every
/// call, so it must suit the most sequences and the most keys that there may be. So few
/// multiprocessors fall far behind the memory on a long cache.
std::vector<AttentionTiling> cluster_keys(const std::vector<AttentionTiling>& rings,
                                          const Node& node, const Sizes& sizes,
                                          const Target& target) {
  constexpr int64_t kLargestCluster = 8, kShortShare = 256;
  const Shape& shape = node.type.shape;
  std::vector<AttentionTiling> clusters;
  for (AttentionTiling t : rings) {
    const int64_t tiles = std::max<int64_t>(sizes.tiles(t), 1);
    t.split = static_cast<int>(std::bit_floor<uint64_t>(
        std::min<int64_t>({target.multiprocessors / tiles, hardware_of(target).has.largest_cluster,
                           kLargestCluster})));
    t.is_cluster = true;
    const int64_t most_tiles = (shape[0] * shape[2] / t.packed).range().max;
    const bool is_short = sizes.most_keys <= kShortShare * t.split;
    if (t.split > 1 && shape[1] == 1 && most_tiles <= 4 * tiles && is_short) clusters.push_back(t);
  }
  return clusters;
}

/// Appends the `count` most promising. As the model is rough, few may have the same grid of warps.
void shortlist(const std::vector<AttentionTiling>& tilings, size_t count, const Sizes& sizes,
               const CostModel& cost, std::vector<Proposal>& proposals) {
  constexpr size_t kMostAlike = 2;
  std::vector<std::pair<AttentionTiling, Estimate>> candidates;
  for (AttentionTiling tiling : tilings) {
    tiling.ranged = sizes.ranged;
    if (!sizes.fit(tiling, cost.target())) continue;
    tiling.ahead = sizes.ahead(tiling, cost.target());
    candidates.emplace_back(tiling, cost.estimate(sizes.counts(tiling)));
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

/// Strict float32 on tensor cores, for an attention that is bound by arithmetic. It wins only where
/// those are many times as fast as FMAs, so it is offered only to be timed.
void add_split_float32(const Problem& problem, const Sizes& sizes, const CostModel& cost,
                       std::vector<Proposal>& proposals) {
  constexpr double kLeastMicroseconds = 5, kShareOfFma = 0.8;
  constexpr int kLeastQueries = 32, kWidestHead = 256;
  const auto suits = [](int64_t head) { return 0 < head && head <= kWidestHead; };
  if (!problem.device || !has_atom(problem.target, DType::f32) || !suits(sizes.depth) ||
      !suits(sizes.width) || sizes.queries < kLeastQueries || sizes.rounds_weights ||
      roofline(problem) < kLeastMicroseconds) {
    return;
  }
  std::vector<AttentionTiling> tilings = mma_tilings(sizes);
  // The parts of the operands need registers, and the scores are too dear to compute twice.
  std::erase_if(tilings, [&](const AttentionTiling& t) {
    return t.keys > 48 * t.key_warps || t.columns < std::min<int64_t>(sizes.width, 128) ||
           t.queries * t.columns * t.key_warps > 64 * t.threads();
  });
  std::vector<Proposal> own;
  shortlist(tilings, 4, sizes, cost, own);
  if (own.empty()) return;
  const double factor = kShareOfFma * proposals[0].microseconds / own[0].microseconds;
  for (Proposal& each : own) each.microseconds *= factor;
  std::ranges::move(own, std::back_inserter(proposals));
}

}  // namespace

SharedLayout AttentionTiling::shared(DType dtype, int depth) const {
  using Type = SharedType;
  if (form == Form::wgmma) {
    const auto panels = [](int length) {
      return whole_units(length, kPanelColumns) / kPanelColumns;
    };
    return {{{"queries", Type::stage(queries), query_slots, panels(depth)},
             {"keys", Type::stage(keys), slots, panels(depth)},
             {"values", Type::stage(keys), slots, panels(columns)},
             {"panels", Type::stage(16), query_warps},
             {"query_ring", Type::ring(query_slots)},
             {"key_ring", Type::ring(slots)},
             {"value_ring", Type::ring(slots)}}};
  }
  // Rows are padded to spread them over the banks.
  const Type real = Type::of(dtype == DType::f64 ? dtype : DType::f32);
  const SharedArray shown{"shown", {"u32", 4}, skips ? threads() / 32 : 0};
  if (form == Form::fma) {
    const int chunk = kChunkBytes / real.bytes;
    SharedArrays kept{{"weights", real, queries, keys + chunk}, shown};
    SharedArrays factors{{"keys", real, keys, depth_step + chunk}};
    // Queries of a single step are loaded once.
    (depth <= depth_step ? kept : factors)
        .emplace_back("queries", real, queries, depth_step + chunk);
    return {kept, factors, {SharedArray{"values", real, keys, columns}}};
  }
  depth = whole_units(depth, atom_for(dtype)->depth);
  Type values = Type::tile(is_int8(dtype) ? DType::f16 : dtype, keys, columns);
  values.spelling = "Tile<Mixing::Atom, {}, {}>";
  const Type key_tile = Type::tile(dtype, keys, depth);
  const SharedArrays operands{
      {"queries", Type::tile(dtype, queries, depth)},
      {"keys", key_tile},
      {"values", values},
      {"later_stages", Type::of(DType::u8), stages - 1, key_tile.bytes + values.bytes}};
  const SharedArrays merged{{"sums", real, key_warps, queries, columns + 8},
                            {"peaks", real, key_warps, queries},
                            {"totals", real, key_warps, queries}};
  const int parts = is_cluster ? std::min(packed, queries) * split : 0;
  return {{shown, {"inbox", real, parts * (columns + 4)}}, operands, merged};
}

std::vector<Proposal> propose_tilings(const Problem& problem, const Node& node,
                                      const MaskLayouts& masks,
                                      const std::optional<QuantizedHeads>& quantized) {
  const Graph& graph = problem.region.graph;
  const Target& target = problem.target;
  const Sizes given(problem, node, masks);
  const Sizes sizes = quantized ? given.quantized(*quantized, false) : given;
  const Sizes for_mma = quantized ? given.quantized(*quantized, true) : given;
  const bool tensor_cores = suits_tensor_cores(node, sizes, target);
  // TMA needs a tensor to read, unless there is nothing to compute.
  const Expr keys = graph[node.operands[1]].type.shape[1];
  const bool has_keys = is_less(0, keys) || keys == node.type.shape[1];

  const CostModel cost(problem);
  std::vector<Proposal> proposals;
  shortlist(fma_tilings(sizes), tensor_cores || quantized ? 1 : 3, sizes, cost, proposals);
  if (tensor_cores || quantized) shortlist(mma_tilings(for_mma), 6, for_mma, cost, proposals);
  if (sizes.keys > Sizes::kFewKeys && sizes.width > 0 && !sizes.rounds_weights) {
    const bool has_mma = proposals.back().config.at("form") == "mma";
    const Sizes& own = has_mma ? for_mma : sizes;
    const std::vector whole = has_mma ? mma_tilings(own) : fma_tilings(sizes);
    const auto rings = has_mma ? ring_tilings(own, target) : std::vector<AttentionTiling>();
    // With fewer tiles than half the multiprocessors, a ring cannot make up for the idle ones.
    if (!rings.empty() && 2 * own.tiles(rings[0]) > target.multiprocessors) {
      shortlist(rings, 2, own, cost, proposals);
    }
    const auto unsplit = std::ssize(proposals);
    // What gains a little on a short cache would take many times too long once that has grown. Only
    // split keys keep up then, and best in the widest rings.
    const bool may_grow = sizes.most_keys >= kLongGrowth * sizes.keys;
    for (int blocks : {1, 2}) {
      std::vector splits = split_keys(rings, blocks, own, target);
      if (may_grow) keep_widest(splits, blocks);
      shortlist(splits, 2, own, cost, proposals);
    }
    const bool keeps_to_rings = may_grow && std::ssize(proposals) > unsplit;
    for (int blocks = 1; blocks <= Sizes::kMostResident && !keeps_to_rings; ++blocks)
      shortlist(split_keys(whole, blocks, own, target), 2, own, cost, proposals);
    // The cost model does not know what a kernel fewer saves, so these go before the other splits.
    const auto unclustered = std::ssize(proposals);
    shortlist(cluster_keys(rings, node, own, target), 2, own, cost, proposals);
    const auto splits = std::span(proposals).subspan(unsplit);
    for (Proposal& each : std::span(proposals).subspan(unclustered)) {
      each.microseconds =
          0.999 * std::ranges::min(splits, {}, &Proposal::microseconds).microseconds;
    }
    if (may_grow && std::ssize(proposals) > unsplit) {
      proposals.erase(proposals.begin() + 1, proposals.begin() + unsplit);
    }
  }
  if (tensor_cores && hardware_of(target).has.wgmma && atom_for(node)->transposes && has_keys &&
      sizes.width % 4 == 0 && !sizes.skips && !sizes.rounds_weights) {
    shortlist(wgmma_tilings(sizes, target), 5, sizes, cost, proposals);
  }
  if (sizes.dtype == DType::f32 && !atom_for(node) && !quantized) {
    add_split_float32(problem, sizes, cost, proposals);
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
