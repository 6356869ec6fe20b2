// Attention as one kernel, which instantiates one of the forms in kernels/attention/. If blocks
// split the keys, a second merges their results, and ranges.h may put others before it.

#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/jit/named_atom.h"
#include "cuda/jit/parts.h"
#include "cuda/tactics/attention/operands.h"
#include "cuda/tactics/attention/ranges.h"
#include "cuda/tactics/attention/result.h"
#include "cuda/tactics/attention/scorer.h"
#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/tactics.h"
#include "ir/masking.h"
#include "ir/weight_grid.h"

namespace cupola::cuda {
namespace {

using Strided = Emitter::Strided;
using Form = AttentionTiling::Form;

/// The part of the scale that may follow the mask and the search for a row's peak.
double late_scale(const Graph& graph, const Node& node, Form form) {
  const double scale = node.real("scale");
  const Masking masking = Masking::of(graph, node);
  const bool adds = masking.bias || masking.edit || !std::isinf(masking.fill);
  return form != Form::fma && !adds && 1e-6 < scale && scale < 1e6 ? scale : 1;
}

/// The constants that a merge has too.
std::vector<Constant> result_constants(const Graph& graph, const Node& node,
                                       const AttentionTiling& t, const AttentionResult& result) {
  return {{"kWidth", node.type.shape[3]},
          {"kHeadsOutside", result.has_heads_outside()},
          {"kLateScale", spell(late_scale(graph, node, t.form))},
          {"kAhead", t.ahead},
          {"kSplit", t.split}};
}

void print_config(Instantiation& text, const Node& node, const AttentionTiling& t,
                  const MaskLayouts& masks, bool has_scorer, const AttentionResult& result,
                  const std::optional<QuantizedHeads>& quantized) {
  const Graph& graph = text.emitter().graph();
  const DType dtype = graph[node.operands[0]].type.dtype;
  const WeightGrid grid = WeightGrid::of(node).value_or(WeightGrid{1, 0});
  const Expr depth =
      round_up(graph[node.operands[0]].type.shape[3], t.form == Form::fma ? 1 : chunk_of(dtype));
  const Masking masking = Masking::of(graph, node);
  const DType bias_type = masking.bias ? graph[*masking.bias].type.dtype : DType::f32;
  const std::string replaces = Json(masking.replaces);
  std::vector<Constant> constants{Constant::type("Bias", format_as(bias_type)),
                                  {"kMasked", masking.mask.has_value()},
                                  {"kMaskVaries", masks.mask.varies(t.packed)},
                                  {"kMaskRun", masks.mask.run},
                                  {"kBiased", masking.bias || masking.edit},
                                  {"kBiasVaries", masks.bias.varies(t.packed)},
                                  {"kBiasRun", masks.bias.run},
                                  {"kHidesFuture", masking.hides_future},
                                  {"kReplaces", "attention::Replaces::" + replaces},
                                  {"kSafe", masking.is_safe},
                                  {"kDepth", depth},
                                  {"kCausal", node.integer("causal") != 0},
                                  {"kPacked", t.packed},
                                  {"kSkips", t.skips},
                                  {"kRanged", t.ranged},
                                  {"kTop", grid.top},
                                  {"kWeightStep", spell(grid.step)},
                                  {"kQueries", t.queries},
                                  {"kKeys", t.keys},
                                  {"kColumns", t.columns},
                                  {"kThreads", t.threads()}};
  constants.push_back(Constant::type("Scorer", has_scorer ? "::Scorer" : "attention::NoScorer"));
  constants.emplace_back("kEdited", masking.edit.has_value());
  std::ranges::move(result_constants(graph, node, t, result), std::back_inserter(constants));
  const SharedLayout shared = t.shared(dtype, static_cast<int>(depth.value()));
  const Atom* atom = atom_for(node) ? atom_for(node) : &kSplitFloat32;
  std::vector<Wgmma> products;
  if (t.form == Form::fma) {
    constants.emplace_back("kDepthStep", t.depth_step);
    return text.config(node.type.dtype, constants, shared);
  }
  if (t.form == Form::mma) {
    constants.emplace_back("kQueryWarps", t.query_warps);
    constants.emplace_back("kKeyWarps", t.key_warps);
    constants.emplace_back("kStages", t.stages);
    const Atom& mixing = quantized ? *atom_for(DType::f16) : *atom;
    constants.push_back(print_named_atom(text.out(), "Mixing", mixing));
    constants.emplace_back("kSplitsWeights", quantized && !atom_for(node) && grid.top == 0);
    if (quantized) {
      std::ranges::move(quantized->constants(graph), std::back_inserter(constants));
      return text.config(quantized->atom(graph), constants, shared);
    }
  } else {
    constants = t.roles().constants(constants);
    constants.emplace_back("kQuerySlots", t.query_slots);
    constants.emplace_back("kSlots", t.slots);
    products = {{.name = "start_scores", .columns = t.keys, .overwrites = true},
                {.name = "add_scores", .columns = t.keys},
                {.name = "add_values",
                 .columns = t.columns,
                 .left_in_registers = true,
                 .transposed_right = true}};
  }
  text.config(*atom, constants, shared, products);
}

/// Of the proposals that first write a bias out, the reference and the best, with what that costs.
std::vector<Proposal> after_writing(const Type& bias, std::vector<Proposal> proposals,
                                    const Problem& problem) {
  const double bandwidth =
      hardware_of(problem.target).rates.bytes_a_microsecond * problem.target.multiprocessors;
  const auto bytes = static_cast<double>(bias.bytes().evaluate(problem.usual));
  std::ranges::stable_sort(proposals.begin() + 1, proposals.end(), {}, &Proposal::microseconds);
  proposals.resize(std::min<size_t>(proposals.size(), 3));
  for (Proposal& each : proposals) each.microseconds += kLaunchMicroseconds + 2 * bytes / bandwidth;
  return proposals;
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::attention);
  if (!anchor) return {};
  const Graph& graph = problem.region.graph;
  const Node& node = graph[*anchor];
  const Masking masking = Masking::of(graph, node);
  const auto layout = [&](std::optional<Value> operand) {
    if (!operand) return MaskLayout{};
    Emitter scratch(backend(), problem);
    return layout_of(place_mask(*operand, scratch), graph[*operand].type);
  };
  const MaskLayouts masks{layout(masking.mask), layout(masking.bias)};
  Emitter scratch(backend(), problem);
  const std::optional<QuantizedHeads> quantized = QuantizedHeads::of(scratch.builder(), node);
  const auto tilings = [&](const MaskLayouts& layouts) {
    return propose_tilings(problem, node, layouts, quantized);
  };
  const std::optional<Scorer> scorer = Scorer::of(scratch, node);
  if (!scorer) return tilings(masks);

  std::vector<Proposal> proposals;
  if (masking.bias) {
    proposals = after_writing(graph[*masking.bias].type, tilings(masks), problem);
  }
  std::map<std::tuple<Form, int, int>, ScorerCost> costs;
  const auto cost = [&](const AttentionTiling& t) {
    const auto [entry, is_new] = costs.try_emplace({t.form, t.keys, t.key_warps});
    return is_new ? entry->second = scorer->cost(t) : entry->second;
  };
  for (Proposal& proposal : tilings({masks.mask, {}, cost})) {
    proposal.config["has_scorer"] = true;
    proposals.push_back(std::move(proposal));
  }
  return proposals;
}

/// Whether a view is taken of `anchor`, or of anything that follows from it.
bool is_viewed(const Graph& graph, Value anchor) {
  std::set<Value> followers{anchor};
  for (Value value = anchor + 1; value < graph.size(); ++value) {
    const auto follows = [&](Value operand) { return followers.contains(operand); };
    if (std::ranges::none_of(graph[value].operands, follows)) continue;
    if (category(graph[value].op) == Category::view) return true;
    followers.insert(value);
  }
  return false;
}

/// For an attention and a region that reads its result through views, as a model's output may.
std::vector<Proposal> propose_with_views(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::attention);
  if (!anchor) return {};
  const Graph& graph = problem.region.graph;
  if (graph[*anchor].type.dtype == DType::f64 || !is_viewed(graph, *anchor) ||
      !order_of(Emitter(backend(), problem), graph.outputs, *anchor)) {
    return {};
  }
  return propose(problem);
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<AttentionTiling>();
  const Graph& graph = emitter.graph();
  const Value anchor = problem.region.anchor(Op::attention).value();
  const auto quantized = QuantizedHeads::of(emitter.builder(), graph[anchor]);
  const Node node = !quantized ? graph[anchor]
                    : t.form == Form::mma
                        ? quantized->in_bytes(graph[anchor])
                        : quantized->in_whole_numbers(emitter.builder(), graph[anchor]);
  const DType dtype = graph[node.operands[0]].type.dtype;
  const Shape& shape = node.type.shape;
  const Shape& key = graph[node.operands[1]].type.shape;
  const Expr batches = shape[0], queries = shape[1], heads = shape[2], width = shape[3];

  Instantiation text(emitter);
  std::vector<std::string> fields, maps;
  for (int i = 0; i < 3; ++i) {
    const Strided view = place_heads(node.operands[i], t.form, emitter);
    fields.push_back(t.form == Form::wgmma ? "{}" : pass_tensor(text, view, format_as(dtype), 3));
    if (t.form != Form::wgmma) continue;
    const Ints box{i == 0 ? t.queries : t.keys, 1, kPanelColumns};
    maps.push_back(map_boxes(text, view, graph[node.operands[i]].type, box));
  }
  const auto pass_mask = [&](std::optional<Value> operand) {
    fields.emplace_back("{}");
    if (!operand) return MaskLayout{};
    const Strided view = place_mask(*operand, emitter);
    fields.back() = pass_tensor(text, view, format_as(graph[*operand].type.dtype), 4);
    return layout_of(view, graph[*operand].type);
  };
  const Masking masking = Masking::of(graph, node);
  const bool has_scorer = config.contains("has_scorer");
  const MaskLayouts masks{pass_mask(masking.mask),
                          pass_mask(has_scorer ? std::nullopt : masking.bias)};
  const AttentionResult result(emitter, anchor, t);
  const Expr tiles = batches * (heads / t.packed) * ceil_div(queries * t.packed, t.queries) *
                     ceil_div(width, t.columns);
  std::optional<AttentionResult::Partials> partials;
  if (t.split > 1 && !t.is_cluster)
    partials = result.allocate_partials(emitter, tiles, problem.usual);
  const Expr split = partials ? partials->split : t.split;
  for (Expr size : {batches, queries, key[1], heads, heads / key[2], split}) {
    fields.push_back(text.size(size));
  }
  fields.push_back(spell(node.real("scale") / late_scale(graph, node, t.form)));
  fields.push_back(spell(masking.fill));
  fields.emplace_back("{}");
  if (const std::optional<Value> scales = quantized ? quantized->head_scales : std::nullopt) {
    const Expr stride = graph[*scales].type.shape[0] == 1 ? 0 : 2;
    fields.back() = pass_tensor(text, {emitter.dense(*scales), {stride}}, "f32", 1);
  }
  fields.push_back(has_scorer ? Scorer::of(emitter, node).value().print(text, t) : "{}");
  if (t.ranged) {
    fields.push_back(pass_tensor(text, find_ranges(emitter, graph[anchor], t.queries),
                                 "attention::KeyRange", 2));
  }
  text.admit(queries * t.packed);
  print_config(text, node, t, masks, has_scorer, result, quantized);

  const std::string form = t.is_cluster ? "cluster" : config.at("form").get<std::string>();
  text.include(fmt::format("attention/{}.cuh", form));
  std::vector arguments{fmt::format("{{{}}}", fmt::join(fields, ", ")),
                        partials ? result.pass_partials(text, *partials) : result.print(text)};
  arguments.insert(arguments.end(), maps.begin(), maps.end());

  const Expr blocks = t.form == Form::wgmma ? text.persist({tiles}, problem.target) : tiles * split;
  const Footprint footprint{
      .threads = t.threads(),
      .shared_bytes = t.shared(dtype, static_cast<int>(key[3].value())).bytes(),
      .cluster = t.is_cluster ? t.split : 1,
      .resident = t.resident_blocks};
  Writer& out = text.out();
  std::move(text).launch(blocks, footprint, [&] {
    out.line("attention::by_{}<Config>({}, {});", form,
             t.form == Form::wgmma ? kOwnWorker : kOwnTile, fmt::join(arguments, ", "));
  });
  if (partials) result.merge(emitter, *partials, result_constants(graph, node, t, result));
}

}  // namespace

const Tactic kAttention{"attention", propose, build};
const Tactic kViewedAttention{"attention", propose_with_views, build, 2};

}  // namespace cupola::cuda
