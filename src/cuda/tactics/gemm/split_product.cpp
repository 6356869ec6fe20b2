// A deep product with few results, on a GPU that has no clusters to share the depth in. One kernel
// stores the sums of each part of the depth, and a generated one adds them in order and does the
// rest. If a norm follows, that second kernel would have run anyway.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemm/product.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// A part has at least this many steps, of eight chunks.
constexpr int64_t kLeastSteps = 3;
/// With more results than this for each multiprocessor, there are tiles enough.
constexpr int64_t kFewResults = 2048;

/// Has the emitter read `anchor` as the sum of the results of a batch of products.
std::optional<Product> split(Emitter& emitter, Value anchor, int64_t parts) {
  Builder& b = emitter.builder();
  const auto [dtype, shape] = b.type(anchor);
  const auto [left, right] = factors_of(emitter, anchor);
  const Expr depth = b.shape(left)[2], step = 8 * chunk_of(b.dtype(left));
  if (b.shape(left)[0] != 1 || !is_multiple(depth, parts * step) ||
      is_less(depth, parts * step * kLeastSteps)) {
    return std::nullopt;
  }
  const auto cut = [&](Value factor) {
    return b.permute(b.reshape(factor, {b.shape(factor)[1], parts, depth / parts}), {1, 0, 2});
  };
  const Values factors{cut(left), cut(right)};
  const Attributes attributes{{"tf32", b[anchor].integer("tf32")}};
  const Value batch = b.add(Op::matmul, factors, attributes);
  const auto wide = [&](int i) { return b.cast(factors[i], DType::f32); };
  const Value partial = is_half(dtype) ? b.add(Op::matmul, {wide(0), wide(1)}, attributes) : batch;
  Value sum = b.slice(partial, 0, 0, 1);
  for (int64_t part = 1; part < parts; ++part)
    sum = b.add(Op::add, {sum, b.slice(partial, 0, part, 1)});
  emitter.replace(anchor, b.cast(b.reshape(sum, shape), dtype));
  return Product{batch, {partial}};
}

/// Whether a run of two regions is a product, and then reductions over its results.
bool ends_in_reductions(const Region& region, Value anchor, const Emitter& emitter) {
  const Graph& graph = region.graph;
  const auto is_reduction = [](const Node& node) { return node.op == Op::reduce; };
  const auto reduction = std::ranges::find_if(graph.nodes, is_reduction);
  if (reduction == graph.nodes.end()) return false;
  const Shape& swept = graph[reduction->operands[0]].type.shape;
  return std::ranges::none_of(emitter.remainder({anchor}).graph.nodes, is_reduction) &&
         swept == graph[anchor].type.shape && std::ranges::all_of(graph.outputs, [&](Value output) {
           return graph[output].type.shape == swept;
         });
}

template <bool kReduced>
std::vector<Proposal> propose(const Problem& problem) {
  const auto& [region, target, usual, device, are_weights_cached] = problem;
  const Values anchors = region.anchors();
  if (!has_atoms(problem) || hardware_of(target).has.largest_cluster > 1 || anchors.size() != 1 ||
      !suits_any_atom(region.graph, anchors[0]) ||
      region.graph[anchors[0]].type.elements().evaluate(usual) >
          kFewResults * target.multiprocessors) {
    return {};
  }
  std::vector<Proposal> proposals;
  for (int64_t parts : {2, 3, 4, 6, 8, 12}) {
    Emitter scratch(backend(), problem);
    if (kReduced && !ends_in_reductions(region, anchors[0], scratch)) break;
    const std::optional<Product> product = split(scratch, anchors[0], parts);
    if (!product) continue;
    const double adding = kLaunchMicroseconds + 0.03 * static_cast<double>(parts);
    for (const Offer& offer : offers_for(*product, 1, scratch, problem)) {
      proposals.push_back({{{"parts", parts}, {"tilings", Json::array({offer.tiling})}},
                           offer.microseconds() + adding});
    }
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Product product = split(emitter, problem.region.anchors()[0], config["parts"]).value();
  launch_products({product}, config, emitter, problem);
}

}  // namespace

const Tactic kSplitProduct{"split_product", propose<false>, build};
const Tactic kSplitReducedProduct{"split_product", propose<true>, build, 2};

}  // namespace cupola::cuda
