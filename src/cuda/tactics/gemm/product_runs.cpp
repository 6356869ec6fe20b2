// Runs of regions that one form of a product takes whole.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemm/product.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// `value`, and each sum in turn that is all that reads the one before.
Values sums_after(const Graph& graph, Value value) {
  const std::vector<Values> users = users_of(graph);
  Values sums{value};
  while (users[value].size() == 1 && users[value][0] != kResult &&
         graph[users[value][0]].op == Op::add) {
    value = users[value][0];
    sums.push_back(value);
  }
  return sums;
}

/// Whether an anchor is a product of what the run of regions is given.
bool stands_alone(const Emitter& emitter, Value anchor) {
  const Node& product = emitter.graph()[anchor];
  return suits_any_atom(emitter.graph(), anchor) &&
         std::ranges::none_of(emitter.remainder(product.operands).graph.nodes, is_head);
}

/// Products of eight bits have scales of their own, so they keep their sums apart, and any scalar
/// work may join them.
std::optional<Product> as_scaled_sum(const Emitter& emitter, const Values& anchors,
                                     const Values& outputs) {
  const Graph& graph = emitter.graph();
  const auto [work, leaves] = emitter.remainder(outputs, anchors);
  const auto is_alike = [&](Value value) {
    return graph[value].type.shape == graph[anchors[0]].type.shape;
  };
  const bool is_gate = graph[anchors[0]].operands[0] == graph[anchors[1]].operands[0];
  const bool applies = !is_gate && outputs.size() == 1 && is_alike(outputs[0]) &&
                       is_alike(anchors[1]) && std::ranges::none_of(work.nodes, is_head);
  if (!applies) return std::nullopt;
  return Product{.anchor = anchors[0], .outputs = outputs, .addend = anchors[1]};
}

/// Two products that are only added, as in a residual block with a projection on its shortcut, are
/// one product through both depths. This has the emitter read the first anchor as the sum of both.
std::optional<Product> as_sum(Emitter& emitter, const Graph& graph, const Values& anchors,
                              const Values& outputs) {
  if (!stands_alone(emitter, anchors[0]) || !stands_alone(emitter, anchors[1])) return std::nullopt;
  const Atom* atom = atom_for(graph, graph[anchors[0]]);
  if (atom != atom_for(graph, graph[anchors[1]])) return std::nullopt;
  if (is_narrow(atom->left)) return as_scaled_sum(emitter, anchors, outputs);
  const Values first = sums_after(graph, anchors[0]), second = sums_after(graph, anchors[1]);
  if (std::ranges::find_first_of(first, second) == first.end()) return std::nullopt;

  const Values& terms = graph[second[1]].operands;
  emitter.replace(second[1], terms[0] == anchors[1] ? terms[1] : terms[0]);
  if (!ends_in(emitter, outputs, anchors[0])) return std::nullopt;
  return Product{.anchor = anchors[0], .outputs = outputs, .addend = anchors[1]};
}

std::optional<Product> find_sum(const Region& region, Emitter& emitter) {
  const Values anchors = region.anchors();
  return anchors.size() == 2 ? as_sum(emitter, region.graph, anchors, region.graph.outputs)
                             : std::nullopt;
}

/// A product or a sum of two, and a further product of its result, which something else reads too.
std::optional<Product> find_relay(const Region& region, Emitter& emitter) {
  const Graph& graph = region.graph;
  const Values anchors = region.anchors();
  if (anchors.size() < 2 || graph.outputs.size() != 2) return std::nullopt;
  const Product next{anchors.back(), {graph.outputs[1]}};
  const Values own{graph.outputs[0]};
  if (!suits_any_atom(graph, next.anchor) || !ends_in(emitter, next.outputs, next.anchor))
    return std::nullopt;
  std::optional<Product> first;
  if (anchors.size() == 3) {
    first = as_sum(emitter, graph, anchors, own);
  } else if (stands_alone(emitter, anchors[0]) && ends_in(emitter, own, anchors[0])) {
    first = Product{anchors[0], own};
  }
  if (first) first->next = std::make_shared<Product>(next);
  return first;
}

/// A convolution, its activation, and a max pool that is all that reads those.
std::optional<Product> find_pool(const Region& region, Emitter& emitter) {
  const Graph& graph = region.graph;
  const Values anchors = region.anchors();
  if (anchors.size() != 2 || !suits_any_atom(graph, anchors[0])) return std::nullopt;
  const Node& pool = graph[anchors[1]];
  const bool applies =
      pool.op == Op::pool && pool.text("combine") == "max" &&
      product_type(pool.type.dtype) == graph[anchors[0]].type.dtype &&
      size_of(pool.type.dtype) == size_of(graph[graph[anchors[0]].operands[0]].type.dtype) &&
      activation_ops(emitter, pool.operands[0], anchors[0]) &&
      ends_in(emitter, graph.outputs, anchors[1]) &&
      std::ranges::none_of(graph.nodes, [](const Node& node) { return node.op == Op::reduce; });
  if (!applies) return std::nullopt;
  return Product{.anchor = anchors[0], .outputs = graph.outputs, .pool = anchors[1]};
}

template <auto kFind, const Form&... kForms>
std::vector<Proposal> propose(const Problem& problem) {
  if (!has_atoms(problem)) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Product> product = kFind(problem.region, scratch);
  if (!product) return {};
  std::vector<Proposal> proposals;
  for (const Form* form : {&kForms...})
    std::ranges::move(propose_alone(*form, *product, scratch, problem),
                      std::back_inserter(proposals));
  return proposals;
}

template <auto kFind>
void build(const Problem& problem, const Json& config, Emitter& emitter) {
  launch_products({kFind(problem.region, emitter).value()}, config, emitter, problem);
}

}  // namespace

const Tactic kSummedProducts{"summed_products", propose<find_sum, kPersistentForm>, build<find_sum>,
                             2, kTriggers};
const Tactic kRelayedProduct{"relayed_products", propose<find_relay, kPersistentForm>,
                             build<find_relay>, 2, kTriggers};
const Tactic kRelayedSum{"relayed_products", propose<find_relay, kPersistentForm>,
                         build<find_relay>, 3, kTriggers};
const Tactic kPooledStem{"pooled_stem", propose<find_pool, kStemForm, kSweptStemForm>,
                         build<find_pool>, 2, kTriggers};

}  // namespace cupola::cuda
