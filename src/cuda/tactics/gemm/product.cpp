// Matmul and convolution as one kernel, with whatever scalar work and views come before and after
// printed into it. The kernel may also take in the norm before a matmul, or run several products
// that do not depend on each other, each on blocks of its own.

#include "cuda/tactics/gemm/product.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "cuda/backend.h"
#include "cuda/tactics/gemm/fold_norm.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// Beyond this much work, a launch saved is not worth the candidates' compile time.
constexpr double kLongestShared = 25;
/// Beyond this much, it is worth that of a few.
constexpr double kLongShared = 4;
constexpr size_t kMostLongShared = 4;
/// With more arithmetic, taking the moments again in every block costs more than a norm's kernel.
constexpr int64_t kMostNormedFlops = 2'000'000'000;

/// Where a form with persistent blocks leads, the others seldom win, and large layers are slow to
/// time.
constexpr size_t kMostLargeOffers = 7;

/// The cp.async form comes last, as it may lay tensors out anew in a scratch emitter that the forms
/// share.
const std::array kForms{&kPersistentForm, &kHaloForm,      &kTmaForm,
                        &kStemForm,       &kSweptStemForm, &kCpAsyncForm};

bool is_reduction(const Node& node) { return node.op == Op::reduce; }

/// The anchors that a value depends on directly, and -1 if on a reduction too.
Values heads_of(const Graph& graph, Value value) {
  const auto [part, leaves] = extract(graph, {value}, [&](Value v) {
    return graph[v].op == Op::input || category(graph[v].op) == Category::anchor;
  });
  Values heads;
  std::ranges::copy_if(leaves, std::back_inserter(heads),
                       [&](Value leaf) { return graph[leaf].op != Op::input; });
  if (std::ranges::any_of(part.nodes, is_reduction)) heads.push_back(-1);
  return heads;
}

/// The region's products, if it is no more than independent ones, or one behind a norm.
std::vector<Product> find_products(const Region& region, Emitter& emitter) {
  const Graph& graph = region.graph;
  std::vector<Product> products;
  Values others = graph.outputs;
  for (Value anchor : region.anchors()) {
    const auto follows_another = [&](Value operand) {
      return std::ranges::any_of(heads_of(graph, operand), [](Value head) { return head >= 0; });
    };
    if (!suits_any_atom(graph, anchor) ||
        std::ranges::any_of(graph[anchor].operands, follows_another)) {
      return {};
    }
    Product& product = products.emplace_back(Product{anchor, {}});
    std::erase_if(others, [&](Value output) {
      const bool is_own = heads_of(graph, output) == Values{anchor} &&
                          graph[output].type.shape == graph[anchor].type.shape;
      if (is_own) product.outputs.push_back(output);
      return is_own;
    });
    if (product.outputs.empty()) return {};
  }
  if (std::ranges::none_of(graph.nodes, is_reduction)) {
    return others.empty() ? products : std::vector<Product>();
  }
  const auto is_normalized = [&](Value output) { return heads_of(graph, output) == Values{-1}; };
  if (products.size() != 1 || !std::ranges::all_of(others, is_normalized)) return {};
  const std::optional<Product> folded = fold_norm(emitter, products[0], others);
  return folded ? std::vector{*folded} : std::vector<Product>();
}

/// Whether a sibling can run in the launch that `lead` needs, and is cut alike.
bool goes_with(const Offer& lead, const Offer& other, const Target& target) {
  const Footprint &a = lead.footprint, &b = other.footprint;
  return a.threads == b.threads && a.cluster == b.cluster && other.columns <= 4 * lead.columns &&
         b.shared_bytes <= std::max(a.shared_bytes, half_of_shared(target));
}

/// For runs of kProducts regions that each have a product, after a norm if kNormed.
template <size_t kProducts, bool kNormed>
std::vector<Proposal> propose(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  if (!has_atoms(problem) || problem.region.anchors().size() != kProducts ||
      std::ranges::any_of(graph.nodes, is_reduction) != kNormed ||
      ((kProducts > 1 || kNormed) && roofline(problem) > kLongestShared)) {
    return {};
  }
  // A transposed convolution of volumes has eight siblings, whose runs would double its build.
  const bool has_volumes = graph[problem.region.anchors()[0]].op == Op::convolution &&
                           graph[problem.region.anchors()[0]].type.rank() == 5;
  if (kProducts > 1 && has_volumes && roofline(problem) > kLongShared) return {};
  const auto flops = [&](Value anchor) {
    return flop_count(graph, graph[anchor]).evaluate(problem.usual);
  };
  if (kNormed && flops(problem.region.anchors()[0]) > kMostNormedFlops) return {};
  Emitter scratch(backend(), problem);
  const std::vector<Product> products = find_products(problem.region, scratch);
  if (products.empty()) return {};

  // A sibling gets a share of the GPU by its work. Moving data counts for more than arithmetic at
  // these sizes, so the shares are evened out.
  std::vector<double> work;
  for (Value anchor : problem.region.anchors())
    work.push_back(std::sqrt(1. + static_cast<double>(flops(anchor))));
  const double total = std::accumulate(work.begin(), work.end(), 0.);
  std::vector<std::vector<Offer>> offers;
  for (size_t i = 0; i < kProducts; ++i)
    offers.push_back(offers_for(products[i], work[i] / total, scratch, problem));

  const size_t heaviest = std::ranges::max_element(work) - work.begin();
  std::vector<Proposal> proposals;
  if constexpr (kProducts == 1) {
    std::ranges::transform(offers[0], std::back_inserter(proposals), proposal_of);
    return proposals;
  }
  for (const Offer& lead : offers[heaviest]) {
    Proposal proposal{{{"tilings", Json::array()}}, 0};
    for (size_t i = 0; i < kProducts; ++i) {
      auto own = std::ranges::find(offers[i], lead.tiling, &Offer::tiling);
      if (work[i] != work[heaviest] || own == offers[i].end()) {
        own = std::ranges::find_if(
            offers[i], [&](const Offer& other) { return goes_with(lead, other, problem.target); });
      }
      if (own == offers[i].end()) break;
      proposal.config["tilings"].push_back(own->tiling);
      proposal.microseconds = std::max(proposal.microseconds, own->microseconds());
    }
    if (proposal.config["tilings"].size() == kProducts) proposals.push_back(std::move(proposal));
  }
  if ((has_volumes || roofline(problem) > kLongShared) && proposals.size() > kMostLongShared) {
    std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
    proposals.resize(kMostLongShared);
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  launch_products(find_products(problem.region, emitter), config, emitter, problem);
}

}  // namespace

Proposal proposal_of(const Offer& offer) {
  Proposal proposal = offer.estimate.propose({{"tilings", Json::array({offer.tiling})}});
  if (offer.reverses) proposal.config["backwards"] = false;
  return proposal;
}

const Form& form_of(const Json& tiling) {
  return **std::ranges::find(kForms, tiling["form"].get<std::string>(), &Form::name);
}

std::vector<Offer> offers_for(const Product& product, double share, Emitter& emitter,
                              const Problem& problem) {
  const Setting setting{CostModel(problem, share), problem.usual, roofline(problem), share == 1};
  std::vector<Offer> all;
  for (const Form* form : kForms) {
    for (Offer& offer : form->offer(product, emitter, setting)) {
      offer.tiling["form"] = form->name;
      all.push_back(std::move(offer));
    }
  }
  std::ranges::stable_sort(all, {}, &Offer::microseconds);
  const auto leads = [&](const Form& form) { return all[0].tiling["form"] == form.name; };
  if (all.size() > kMostLargeOffers && (leads(kPersistentForm) || leads(kHaloForm))) {
    all.erase(all.begin() + kMostLargeOffers, all.end());
  }
  return all;
}

std::vector<Proposal> propose_alone(const Form& form, const Product& product, Emitter& emitter,
                                    const Problem& problem) {
  std::vector<Proposal> proposals;
  for (Offer& offer :
       form.offer(product, emitter, {CostModel(problem), problem.usual, roofline(problem), true})) {
    offer.tiling["form"] = form.name;
    proposals.push_back(proposal_of(offer));
  }
  return proposals;
}

void launch_products(const std::vector<Product>& products, const Json& config, Emitter& emitter,
                     const Problem& problem) {
  Instantiation text(emitter);
  Writer& out = text.out();
  std::vector<Member> members;
  for (const Product& product : products) {
    const Json& tiling = config["tilings"][members.size()];
    const Form& form = form_of(tiling);
    text.include(fmt::format("gemm/{}.cuh", form.name));
    out.block(
        fmt::format("namespace product{}", members.size()),
        [&] { members.push_back(form.print(product, tiling, text, problem)); }, "\n");
  }

  Footprint footprint = members[0].footprint;
  std::vector<std::string> ends{"0"};
  Expr blocks = 0;
  for (const Member& member : members) {
    footprint.shared_bytes = std::max(footprint.shared_bytes, member.footprint.shared_bytes);
    footprint.resident = std::min(footprint.resident, member.footprint.resident);
    blocks = blocks + member.blocks;
    if (&member != &members.back()) ends.push_back(text.size(blocks));
  }
  const std::string trigger = text.trigger(config), direction = text.direction(config);
  std::move(text).launch(blocks, footprint, [&] {
    out.line("const auto trigger = {};", trigger);
    out.line("const bool backwards = {};", direction);
    for (size_t i = 0; i < members.size(); ++i) {
      const bool is_last = i + 1 == members.size();
      out.block(is_last ? "" : fmt::format("if ({} < {})", kOwnTile, ends[i + 1]), [&] {
        out.line("using namespace product{};", i);
        out.line("const u32 tile = {} - {};", kOwnTile, ends[i]);
        out.line("return {};", members[i].statement);
      });
    }
  });
  for (const Product& product : products) emitter.allow_over_residuals(product.outputs);
}

std::string print_epilogue_and_norm(Instantiation& text, const Product& product, Results results,
                                    int parts, Expr blocks, int lane_columns) {
  if (product.partner) results.sums = product.anchor, results.partner = product.partner;
  results.shows_first = product.row_parts.has_value();
  const std::string epilogue =
      lane_columns > 4
          ? Epilogue::storing(text.emitter(), results, lane_columns).print(text, "Epilogue")
          : print_epilogue(text, "Epilogue", results, parts);
  return fmt::format("{}, {}", epilogue, print_norm(text, product, results, blocks));
}

int lane_columns(const Graph& graph, const Product& product, Expr columns, int warp_columns,
                 int parts) {
  if (parts > 1 || product.norm || !is_narrow(graph[product.outputs[0]].type.dtype)) return 4;
  int run = kAlignment;
  while (run > 4 &&
         (warp_columns % (4 * run * product.layers()) != 0 || !is_multiple(columns, run)))
    run /= 2;
  return run;
}

std::vector<Wgmma> wgmmas_for(const Atom& atom, const Wgmma& wgmma) {
  if (!atom.promotes) return {wgmma};
  return {wgmma, {.name = "first_wgmma", .columns = wgmma.columns, .overwrites = true}};
}

int band_of(int64_t slices, int columns, int64_t depth_bytes) {
  // A band stays in the cache if it can, but is never much narrower than a wave of tiles is tall.
  constexpr int64_t kCachedBytes = 8 << 20, kLeastColumns = 1024;
  const int64_t most =
      std::max(kCachedBytes / std::max<int64_t>(depth_bytes, 1), kLeastColumns) / columns;
  return slices <= most ? 0 : balanced(slices, static_cast<int>(most));
}

const Tactic kProduct{"product", propose<1, false>, build, 1, kTriggers};
const Tactic kNormedProduct{"normed_product", propose<1, true>, build, 2, kTriggers};
const Tactic kTwoProducts{"sibling_products", propose<2, false>, build, 2, kTriggers};
const Tactic kThreeProducts{"sibling_products", propose<3, false>, build, 3, kTriggers};

}  // namespace cupola::cuda
