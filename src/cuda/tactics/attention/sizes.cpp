#include "cuda/tactics/attention/sizes.h"

#include <algorithm>
#include <cmath>

#include "cuda/jit/parts.h"
#include "cuda/tactics/attention/ranges.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"

namespace cupola::cuda {
namespace {

using Form = AttentionTiling::Form;

/// Up to this many queries, the mask is small beside the keys that it may hide.
constexpr int kFewQueries = 16;
/// Beyond this many, the estimate of registers leaves too little for error.
constexpr int kMostRegisters = 232;

/// What a thread holds of the mask and the bias, for this many scores in `rows` rows.
int mask_registers(const MaskLayouts& masks, const AttentionTiling& t, int scores, int rows) {
  const auto registers = [&](const MaskLayout& mask) {
    return (mask.varies(t.packed) ? scores : scores / rows) / mask.run * ((mask.bytes + 3) / 4);
  };
  const ScorerCost scorer = masks.scorer(t);
  return registers(masks.mask) + registers(masks.bias) + scorer.registers +
         rows * scorer.row_registers;
}

/// Roughly the instructions that a mask or a bias adds for each score.
double mask_instructions(const MaskLayout& mask, int packed) {
  return mask.varies(packed) ? 6. / mask.run : std::min(mask.bytes, 1) / 2.;
}

/// An upper estimate for one thread: its scores and sums, and what is in flight around them.
int registers(const AttentionTiling& tiling, const AttentionSizes& sizes, const Target& target) {
  const int scores = tiling.queries * tiling.keys / tiling.threads();
  const int sums = tiling.queries * tiling.columns * tiling.key_warps / tiling.threads();
  const int words = sizes.dtype == DType::f64 ? 2 : 1;
  const int warp_queries = tiling.queries / tiling.query_warps;
  const int others = tiling.form == Form::mma ? 44 + warp_queries : 112;
  const bool holds_copies = tiling.form == Form::mma && !hardware_of(target).has.cp_async;
  const bool has_bytes = is_int8(sizes.dtype);
  const int held = holds_copies ? std::max(sizes.depth, tiling.columns)
                   : has_bytes  ? tiling.columns
                                : 0;
  const int queries = has_bytes ? warp_queries * sizes.depth / 128 : 0;
  const int copies = tiling.keys * held / (has_bytes ? 4 : 2) / tiling.threads();
  return (scores + sums) * words + copies + queries +
         mask_registers(sizes.masks, tiling, scores, std::max(warp_queries / 8, 1)) + others;
}

}  // namespace

AttentionSizes::AttentionSizes(const Problem& problem, const Node& node, const MaskLayouts& layouts)
    : dtype(node.type.dtype), masks(layouts), rounds_weights(WeightGrid::of(node)) {
  const Graph& graph = problem.region.graph;
  const Ints query = evaluate(graph[node.operands[0]].type.shape, problem.usual);
  const Ints value = evaluate(graph[node.operands[2]].type.shape, problem.usual);
  const Masking masking = Masking::of(graph, node);
  sequences = query[0] * query[2];
  queries = query[1];
  depth = static_cast<int>(query[3]);
  width = value[3];
  ranged = queries >= kWarpgroupQueries && suits_ranges(problem, node, masks.mask);
  is_causal = node.integer("causal") != 0 || (ranged && masking.hides_future);
  keys = is_causal ? std::min(value[1], queries) : value[1];
  skips = masking.mask && masking.fill == -INFINITY && queries <= kFewQueries && keys > kFewKeys;
  most_keys = skips ? graph[node.operands[1]].type.shape[1].range().max : keys;

  const Expr group = node.type.shape[2] / graph[node.operands[1]].type.shape[2];
  if (group.is_constant() && group.value() > 1 && queries < kWarpgroupQueries) {
    packed = static_cast<int>(group.value());
  }
  head_elements = (sequences * queries + value[0] * value[1] * value[2]) * (depth + width);
  if (const int64_t chunk = chunk_of(dtype); depth % chunk != 0 || width % chunk != 0) {
    padded_bytes = static_cast<double>(head_elements * size_of(dtype));
  }
}

AttentionSizes AttentionSizes::quantized(const QuantizedHeads& heads, bool in_bytes) const {
  AttentionSizes sizes = *this;
  if (heads.varies_in_group) sizes.packed = 1;
  if (in_bytes) sizes.dtype = DType::i8;
  const auto bytes = static_cast<double>(head_elements * size_of(sizes.dtype));
  sizes.padded_bytes = in_bytes && (depth % 16 != 0 || width % 16 != 0) ? bytes : 0;
  sizes.widened_bytes = in_bytes ? 0 : bytes;
  return sizes;
}

int64_t AttentionSizes::tiles(const AttentionTiling& t) const {
  return sequences / t.packed * tiles_over(queries * t.packed, t.queries) *
         tiles_over(width, t.columns) * t.split;
}

bool AttentionSizes::fit(AttentionTiling& t, const Target& target) const {
  constexpr int kThreadRegisters = 255, kRegisterFile = 65536;
  if (t.form == Form::wgmma) {
    const int held = t.keys * 3 / 4 + t.columns / 2 + mask_registers(masks, t, t.keys / 2, 2);
    return held + 32 <= std::min(t.roles().registers(), kMostRegisters) &&
           Footprint{t.threads(), 0}.admits_wgmma(std::max(t.keys, t.columns));
  }
  const int shared_bytes = t.shared(dtype, depth).bytes(), needed = registers(t, *this, target);
  if (shared_bytes > target.shared_bytes || needed > kThreadRegisters) return false;
  // A thread of the mma form copies one column of chunks.
  if (t.form == Form::mma && whole_units(depth, 16) > t.threads() * chunk_of(dtype)) {
    return false;
  }
  const int64_t queued =
      std::max<int64_t>(tiles_over(tiles(t), std::max(target.multiprocessors, 1)), 1);
  t.resident_blocks =
      static_cast<int>(std::min<int64_t>({queued, kMostResident, target.shared_bytes / shared_bytes,
                                          kRegisterFile / (t.threads() * needed)}));
  return true;
}

bool AttentionSizes::streams_keys() const {
  return queries <= kFewQueries && keys > kFewKeys && !is_causal && !is_narrow(dtype) &&
         !rounds_weights && padded_bytes == 0;
}

int AttentionSizes::ahead(const AttentionTiling& t, const Target& target) const {
  constexpr int64_t kAheadBytes = 48 << 10;  // For each multiprocessor.
  if (t.form != Form::mma || !streams_keys() || !hardware_of(target).has.pdl) return 0;
  const int64_t bytes = t.resident_blocks * t.keys * (depth + width) * size_of(dtype);
  return static_cast<int>(std::min<int64_t>(tiles_over(kAheadBytes, bytes), 8));
}

Counts AttentionSizes::counts(const AttentionTiling& t) const {
  // Causal tiles see about half the keys.
  const int64_t rows = std::max<int64_t>(tiles_over(queries * t.packed, t.queries), 1);
  const int64_t all = std::max<int64_t>(tiles_over(keys, int64_t{t.keys} * t.split), 1);
  double steps = 0;
  for (int64_t row = 1; row <= rows; ++row) {
    const int64_t so_far = tiles_over(row * t.queries, int64_t{t.packed} * t.keys * t.split);
    const int64_t seen = is_causal ? std::min(all, so_far) : all;
    steps += static_cast<double>(seen) / static_cast<double>(rows);
  }

  const bool is_wgmma = t.form == Form::wgmma, is_fma = t.form == Form::fma;
  const int teams = is_wgmma ? t.roles().warpgroups : 1,
            warps = t.query_warps * t.key_warps / teams;
  const double own_rows = 1. * t.queries / teams, bytes = SharedType::of(dtype).bytes;
  const double whole_depth = whole_units(depth, 16), scores = steps * own_rows * t.keys;
  const double key_bytes = steps * t.keys * (whole_depth + t.columns) * bytes,
               query_bytes = own_rows * whole_depth * bytes;
  const double each_score = (is_fma ? 20 : 5) + (rounds_weights ? 10 : 0) +
                            mask_instructions(masks.mask, t.packed) +
                            mask_instructions(masks.bias, t.packed) + masks.scorer(t).instructions;
  const double loading = is_wgmma ? 0 : key_bytes / (is_fma ? bytes / 4 : 4);
  const double sums = own_rows * t.columns * t.key_warps;
  const int64_t partials = t.split > 1 ? sequences * queries * width * t.split : 0;
  return {.kernel = is_wgmma ? "attention/wgmma"
                    : is_fma ? "attention/fma"
                             : "attention/mma",
          .footprint = {t.threads(), t.shared(dtype, depth).bytes()},
          .tiles = tiles(t) * teams,
          .tiles_a_block = teams,
          .at_once = teams * t.resident_blocks,
          .warps = warps,
          .longest = static_cast<double>(all) / steps,
          .flops = 2 * scores * (whole_depth + t.columns),
          .rate = !is_fma               ? atom_for(dtype)->rate
                  : dtype == DType::f64 ? &Rates::f64
                                        : &Rates::f32,
          .shared_bytes =
              key_bytes * (is_wgmma ? 1 : t.query_warps) + steps * query_bytes * t.key_warps,
          .instructions = (scores * each_score + loading + steps * sums / 4) / (32 * warps),
          .overlaps = teams * t.resident_blocks * t.stages > 1,
          .input_bytes = key_bytes / teams + query_bytes,
          .steps = steps,
          .barriers = t.stages > 1 ? steps / 2 : steps,
          .refills = is_wgmma ? steps / t.slots : 0,
          .blocking_loads = is_fma ? steps * (1 + whole_depth / t.depth_step) : 0,
          .results = own_rows * t.columns,
          .partial_sums = t.form == Form::mma ? sums : 0,
          .copied_bytes =
              4. * static_cast<double>(partials) + (is_fma ? 0 : padded_bytes) + widened_bytes};
}

}  // namespace cupola::cuda
