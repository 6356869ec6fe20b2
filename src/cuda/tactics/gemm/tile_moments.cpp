#include "cuda/tactics/gemm/tile_moments.h"

#include <numeric>

namespace cupola::cuda {
namespace {

/// The widest run of a row that moves at once, and that of it which is sure to share a group.
std::pair<int64_t, int64_t> run_and_piece(const Type& result, const ResultMoments& moments) {
  const int64_t run = std::gcd(result.shape.back().value(), chunk_of(result.dtype));
  return {run, std::gcd<int64_t>(run, moments.group)};
}

}  // namespace

void keep_for_moments(std::vector<Offer>& offers, const Product& product, const Emitter& emitter) {
  constexpr int kFewestRows = 64;  // Or the moments would be a large share of the result.
  const ResultMoments& moments = product.moments.value();
  const Node& node = emitter.graph()[product.anchor];
  const bool has_batches = node.op == Op::matmul ? emitter.graph()[node.operands[1]].type.rank() > 2
                                                 : node.integer("groups") > 1;
  std::erase_if(offers, [&](const Offer& offer) {
    const auto t = offer.tiling.get<CpAsyncTiling>();
    return has_batches || t.split > 1 || t.rows < kFewestRows ||
           (moments.images != 1 && !is_multiple(moments.pixels, t.rows));
  });
  const int64_t piece = run_and_piece(emitter.graph()[product.outputs[0]].type, moments).second;
  for (Offer& offer : offers) {
    offer.tiling["moment_parts"] =
        ceil_div(moments.pixels, offer.tiling.get<CpAsyncTiling>().rows) * (moments.group / piece);
  }
}

std::string print_tile_moments(Instantiation& text, const Product& product,
                               const CpAsyncTiling& t) {
  Emitter& emitter = text.emitter();
  const ResultMoments& moments = product.moments.value();
  const Type& type = emitter.graph()[product.outputs[0]].type;
  const auto [run, piece] = run_and_piece(type, moments);
  text.include("gemm/tile_moments.cuh");
  const std::vector arguments{
      text.size(moments.images * ceil_div(moments.pixels, t.rows)), text.size(moments.pixels),
      text.pointer(fmt::format("const {}", type.dtype), emitter.dense(product.outputs[0])),
      text.pointer("GroupMoments", moments.place)};
  return fmt::format("take_tile_moments<Config, {}, {}, {}, {}>(tile, {})", type.shape.back(),
                     moments.group, run, piece, fmt::join(arguments, ", "));
}

}  // namespace cupola::cuda
