// Two layers on one input whose results only meet element by element, as in SwiGLU. One kernel
// multiplies the rows by both, so neither result is stored. It reads both weights as they lie.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemm/product.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// For each value, whether it follows from `anchor`. None if anything but scalar work does.
std::optional<std::vector<bool>> scalar_followers(const Graph& graph, Value anchor) {
  std::vector<bool> follows(graph.size());
  follows[anchor] = true;
  for (Value value = anchor + 1; value < graph.size(); ++value) {
    follows[value] =
        std::ranges::any_of(graph[value].operands, [&](Value v) { return follows[v]; });
    if (follows[value] && category(graph[value].op) != Category::scalar) return std::nullopt;
  }
  return follows;
}

std::optional<Product> find_gate(const Region& region, const Emitter& emitter) {
  if (std::ranges::count(region.graph.nodes, Op::reduce, &Node::op) > 0) return std::nullopt;
  return as_gate(emitter, region.anchors(), region.graph.outputs);
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!has_atoms(problem)) return {};
  Emitter scratch(backend(), problem);
  std::vector<Proposal> proposals;
  if (const std::optional<Product> product = find_gate(problem.region, scratch)) {
    std::ranges::transform(offers_for(*product, 1, scratch, problem), std::back_inserter(proposals),
                           proposal_of);
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  launch_products({find_gate(problem.region, emitter).value()}, config, emitter, problem);
}

}  // namespace

std::optional<Product> as_gate(const Emitter& emitter, const Values& anchors,
                               const Values& outputs) {
  const Graph& graph = emitter.graph();
  const auto is_layer = [&](Value anchor) {
    const Node& node = graph[anchor];
    return node.op == Op::matmul && suits_any_atom(graph, anchor) &&
           graph[node.operands[1]].type.rank() == 2 && emitter.is_weight(node.operands[1]);
  };
  if (anchors.size() != 2 || !std::ranges::all_of(anchors, is_layer)) return std::nullopt;
  const Node &first = graph[anchors[0]], &second = graph[anchors[1]];
  const auto a = scalar_followers(graph, anchors[0]), b = scalar_followers(graph, anchors[1]);
  if (!a || !b || first.operands[0] != second.operands[0] ||
      first.attributes != second.attributes ||
      graph[first.operands[1]].type != graph[second.operands[1]].type ||
      std::ranges::none_of(outputs, [&](Value v) { return (*a)[v] && (*b)[v]; }) ||
      std::ranges::any_of(outputs, [&](Value v) { return !(*a)[v] && !(*b)[v]; })) {
    return std::nullopt;
  }
  return Product{.anchor = anchors[0], .outputs = outputs, .partner = anchors[1]};
}

const Tactic kGatedProduct{"gated_product", propose, build, 2, kTriggers};

}  // namespace cupola::cuda
