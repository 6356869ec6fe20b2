// The form of a product that takes any factors: kernels/gemm/cp_async.cuh.

#include "cuda/tactics/gemm/cp_async_tiling.h"
#include "cuda/tactics/gemm/phased_factors.h"
#include "cuda/tactics/gemm/tile_moments.h"

namespace cupola::cuda {
namespace {

struct Restated {
  CpAsyncWork work;
  Part left, right;
  std::optional<Part> partner;
};

/// Packs weights that cannot be copied as they lie, and with `repack` the other factors too.
Restated restate(const Product& product, bool repack, bool by_phase, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[product.anchor];
  const DType dtype = b.dtype(node.operands[0]);
  const int64_t chunk = chunk_of(dtype);
  const auto [left, right] = by_phase ? phased_factors(emitter, product.anchor)
                                      : factors_of(emitter, product.anchor, repack);
  const Expr batches = b.shape(left)[0], depth = round_up(b.shape(left)[2], chunk);

  const auto lay_out = [&](Value factor, bool may_pack) {
    Part part = lower_factor(emitter, factor, chunk);
    if (!may_pack || is_in_memory(part)) return part;
    factor = b.pad(factor, {batches, b.shape(factor)[1], depth});
    emitter.dense(factor);
    return lower_factor(emitter, factor, chunk);
  };
  const bool right_is_weight = emitter.is_weight(right);
  Part lefts = lay_out(left, repack && node.op == Op::matmul);
  Part rights = lay_out(right, repack || right_is_weight);
  std::optional<Part> partner;
  if (product.partner) partner = lay_out(factors_of(emitter, *product.partner).right, true);
  const CpAsyncWork work{.atom = *atom_for(b.graph(), node),
                         .batches = batches,
                         .rows = b.shape(left)[1],
                         .columns = b.shape(right)[1] * product.layers(),
                         .depth = depth,
                         .left_bytes = b.type(b[product.anchor].operands[0]).bytes(),
                         .in_memory = is_in_memory(lefts) && is_in_memory(rights),
                         .right_is_weight = right_is_weight,
                         .repack = repack,
                         .has_norm = product.takes_moments()};
  return {work, std::move(lefts), std::move(rights), std::move(partner)};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  std::vector<Offer> offers;
  if (has_phased_factors(emitter, product.anchor) && !product.moments) {
    offers = offer_tilings(restate(product, false, true, emitter).work, setting);
    for (Offer& each : offers) each.tiling["by_phase"] = true;
  }
  for (bool repack : {false, true}) {
    const CpAsyncWork work = restate(product, repack, false, emitter).work;
    std::ranges::move(offer_tilings(work, setting), std::back_inserter(offers));
    if (work.in_memory) break;
  }
  std::erase_if(offers, [&](const Offer& each) {
    return !shares_evenly(product, each.columns / each.tiling.get<CpAsyncTiling>().column_groups);
  });
  if (product.moments) keep_for_moments(offers, product, emitter);
  return offers;
}

Member print(const Product& product, const Json& tiling, Instantiation& text,
             const Problem& problem) {
  const auto t = tiling.get<CpAsyncTiling>();
  const bool by_phase = tiling.contains("by_phase");
  const auto [work, left, right, partner] = restate(product, t.repack, by_phase, text.emitter());
  const Expr chunks = work.depth / chunk_of(work.atom.left);
  const Expr down = ceil_div(work.rows, t.rows), across = ceil_div(work.columns, t.columns);
  const Footprint footprint = t.footprint(work.atom, problem.target);
  const int warp_columns = t.columns / t.column_groups, parts = t.split * t.depth_groups;
  text.config(
      work.atom,
      {{"kRows", t.rows},
       {"kColumns", t.columns},
       {"kSplit", t.split},
       {"kRowGroups", t.row_groups},
       {"kColumnGroups", t.column_groups},
       {"kDepthGroups", t.depth_groups},
       {"kStages", t.stages},
       {"kAhead", t.ahead},
       {"kBurst", t.burst},
       {"kThreads", footprint.threads},

       {"kWarpgroups", t.warpgroups},
       {"kPipelined", t.pipelined},
       {"kBand", work.batches == 1 ? band_of(across.evaluate(problem.usual), t.columns,
                                             chunks.evaluate(problem.usual) * kAlignment)
                                   : 0},
       {"kWholeSteps", !t.pipelined && is_multiple(chunks, int64_t{8} * t.split)}},
      t.shared(),
      t.warpgroups ? wgmmas_for(work.atom, {.columns = warp_columns}) : std::vector<Wgmma>());

  const bool read_once = work.right_is_weight && are_read_once(down, problem);
  const bool is_grouped = text.emitter().graph()[product.anchor].op == Op::convolution && !by_phase;
  const Expr columns = work.columns / product.layers();
  Results results{product.outputs, is_grouped ? 1 : work.batches, is_grouped ? work.batches : 1,
                  work.rows, columns};
  if (by_phase) results.row_of = phased_rows(text.emitter().graph(), product.anchor);
  const std::vector sizes{text.size(work.batches), text.size(work.rows), text.size(columns),
                          text.size(chunks)};
  const int run = lane_columns(text.emitter().graph(), product, columns, warp_columns, parts);
  const FactorUse use{.is_weight = work.right_is_weight, .read_once = read_once};
  std::vector functors{
      print_factor(text, "Left", left), print_factor(text, "Right", right, use),
      print_epilogue_and_norm(text, product, results, parts, across * t.split, run)};
  if (partner) {
    functors[1] =
        fmt::format("cp_async::Partners<Index, {}, Right, Partner>{{{}, {}, {}}}", warp_columns / 2,
                    functors[1], print_factor(text, "Partner", *partner, use), sizes[2]);
  }
  std::string statement = fmt::format("cp_async::run<Config>(tile, {{{}}}, {}, trigger)",
                                      fmt::join(sizes, ", "), fmt::join(functors, ", "));
  if (product.moments) statement += ", " + print_tile_moments(text, product, t);
  return {work.batches * down * across * t.split, footprint, statement};
}

int part_columns(const Json& tiling) {
  const auto t = tiling.get<CpAsyncTiling>();
  if (tiling.contains("by_phase")) return 0;
  return t.split * t.depth_groups > 1 ? t.columns : t.columns / t.column_groups;
}

bool serves(const Product& product, const Json& tiling, Emitter&, const Problem&) {
  const auto t = tiling.get<CpAsyncTiling>();
  return !product.norm || t.threads() >= t.rows;
}

}  // namespace

const Form kCpAsyncForm{"cp_async", offer, print, part_columns, serves};

}  // namespace cupola::cuda
