// A large product and the group norm after it. The product takes the moments of what it stores, so
// the norm reads that once.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemm/product.h"
#include "cuda/tactics/image/group_norm.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// A smaller image stays in the multiprocessors' shared memory, where the norm reads it once
/// anyway.
constexpr int64_t kLeastBytesEach = 96 << 10;
constexpr size_t kMostProposals = 3;

bool is_reduction(const Node& node) { return node.op == Op::reduce; }

struct Split {
  Product product;
  Values normalized;  ///< The other outputs.
};

/// Divides a run's outputs between its product, whose first is what the norm reads, and the norm.
std::optional<Split> split(const Region& region, const Emitter& emitter) {
  const Graph& graph = region.graph;
  const Values anchors = region.anchors();
  const std::optional<Value> image = normed_value(graph);
  if (anchors.size() != 1 || !image || *image < anchors[0] || !suits_any_atom(graph, anchors[0]) ||
      category(graph[*image].op) == Category::view) {
    return std::nullopt;
  }
  Split found{{anchors[0], {*image}}, {}};
  for (Value output : graph.outputs) {
    if (std::ranges::any_of(emitter.remainder({output}).graph.nodes, is_reduction)) {
      found.normalized.push_back(output);
    } else if (output != *image) {
      found.product.outputs.push_back(output);
    }
  }
  const Values leaves = emitter.remainder({*image}, anchors).leaves;
  const bool applies = std::ranges::count(leaves, anchors[0]) > 0 &&
                       ends_in(emitter, found.product.outputs, anchors[0]);
  return applies ? std::optional(found) : std::nullopt;
}

/// The norm as it will be once the product has been stored.
std::optional<GroupedNorm> norm_after(const Split& found, const Problem& problem) {
  Emitter scratch(backend(), problem);
  for (Value output : found.product.outputs) scratch.result(output);
  const Graph& graph = problem.region.graph;
  std::optional<GroupedNorm> norm = find_grouped_norm(graph, found.normalized, scratch);
  return norm && graph[found.product.anchor].type.shape.back() == norm->channels ? norm
                                                                                 : std::nullopt;
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!normed_value(problem.region.graph) || !has_atoms(problem)) return {};
  Emitter scratch(backend(), problem);
  std::optional<Split> found = split(problem.region, scratch);
  const std::optional<GroupedNorm> norm = found ? norm_after(*found, problem) : std::nullopt;
  if (!norm ||
      norm->bytes().evaluate(problem.usual) < kLeastBytesEach * problem.target.multiprocessors) {
    return {};
  }
  std::vector<GroupNormTiling> tilings = tilings_of(*norm, problem);
  std::erase_if(tilings, [](const GroupNormTiling& t) { return !t.merges_apart; });
  if (tilings.empty()) return {};
  const auto time_of = [&](const GroupNormTiling& t) { return estimate(*norm, t, problem, true); };
  const GroupNormTiling applying = std::ranges::min(tilings, {}, time_of);

  found->product.moments = {norm->images, norm->pixels, norm->group};
  const Form& form = hardware_of(problem.target).has.wgmma ? kHaloForm : kCpAsyncForm;
  std::vector<Proposal> proposals = propose_alone(form, found->product, scratch, problem);
  std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
  proposals.resize(std::min(proposals.size(), kMostProposals));
  for (Proposal& proposal : proposals) {
    proposal.config["norm"] = applying;
    proposal.microseconds += time_of(applying);
    proposal.basis = {};
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Split found = split(problem.region, emitter).value();
  const GroupedNorm sizes = norm_after(found, problem).value();
  const auto parts = config["tilings"][0]["moment_parts"].get<Expr>();
  const Measured measured{emitter.scratch(sizes.groups() * parts * kMomentsBytes), parts};
  found.product.moments = {sizes.images, sizes.pixels, sizes.group, measured.moments};
  launch_products({found.product}, config, emitter, problem);
  // The cache has the end of the product's result.
  normalize(find_grouped_norm(problem.region.graph, found.normalized, emitter).value(),
            config["norm"], measured, true, config, problem, emitter);
}

}  // namespace

const Tactic kProductWithMoments{"product_and_norm", propose, build, 2, kTriggers};

}  // namespace cupola::cuda
