// A layer norm or an RMS norm between two products needs no kernel. The first product measures the
// rows as it stores them, and the second has the norm folded into it. Each keeps a tiling that did
// well when it was alone.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/gemm/fold_norm.h"
#include "cuda/tactics/gemm/row_norm.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// Of each product's tilings.
constexpr size_t kMostTilings = 3;
/// One thread may have to hold all of a row's.
constexpr int64_t kMostParts = 32;
/// Up to this many rows, a norm is better left to `gemv`, which reads the weights as they lie.
constexpr int64_t kFewRows = 32;
/// Roughly what the moments add to the first kernel, and the scales to the second.
constexpr double kAddedMicroseconds = 0.4, kSlowdown = 1.01;

/// A run's work on either side of its norm.
struct Sides {
  Product before, after;
  Values normalized;  ///< The outputs that follow from the norm alone.
  RowParts parts;     ///< Not yet cut.
};

std::optional<Sides> find_sides(const Region& region, Emitter& emitter) {
  const Graph& graph = region.graph;
  const Values anchors = region.anchors();
  const std::optional<RowNorm> norm =
      anchors.size() > 1 ? find_row_norm(emitter, anchors[1]) : std::nullopt;
  if (!norm) return std::nullopt;
  const Value first = anchors[0], x = look_through_reshapes(graph, norm->x);
  const auto& [dtype, shape] = graph[x].type;
  const Values layers(anchors.begin() + 1, anchors.end());
  const auto reads = [&](Value value, Value source) {
    return std::ranges::count(emitter.remainder({value}, {source}).leaves, source) > 0;
  };

  Sides sides{{first, {x}}, {layers[0], {}}, {}, {graph[x].type.elements() / shape.back()}};
  sides.parts.is_centred = norm->mean.has_value();
  for (Value output : graph.outputs) {
    if (std::ranges::any_of(layers, [&](Value layer) { return reads(output, layer); })) {
      sides.after.outputs.push_back(output);
    } else if (reads(output, norm->scale)) {
      sides.normalized.push_back(output);
    } else if (output != x) {
      sides.before.outputs.push_back(output);
    }
  }
  const std::optional<Planar> planar = as_planar(emitter, first);
  if (!planar || planar->groups != 1 || graph[graph[first].operands[0]].type.dtype != dtype ||
      shape.back() != graph[norm->x].type.shape.back() || !reads(x, first) ||
      !ends_in(emitter, sides.before.outputs, first) || sides.after.outputs.empty()) {
    return std::nullopt;
  }

  // What the second kernel reads of the first must be stored.
  Values given = layers;
  given.insert(given.end(), sides.before.outputs.begin(), sides.before.outputs.end());
  Values later = sides.normalized;
  later.insert(later.end(), sides.after.outputs.begin(), sides.after.outputs.end());
  const auto is_result = [&](Value v) {
    return graph[v].type.shape == graph[layers[0]].type.shape;
  };
  given.push_back(first);
  if (std::ranges::count(emitter.remainder(later, given).leaves, first) > (x == first ? 1 : 0) ||
      std::ranges::any_of(emitter.remainder(sides.after.outputs, given).graph.nodes, is_head) ||
      !std::ranges::all_of(sides.after.outputs, is_result)) {
    return std::nullopt;
  }
  if (layers.size() == 1) return sides;
  const std::optional<Product> gate = as_gate(emitter, layers, sides.after.outputs);
  if (gate) sides.after = *gate;
  return gate ? std::optional(sides) : std::nullopt;
}

/// The parts that a tiling of the first product would leave, if they are few and all alike.
std::optional<RowParts> parts_by(const Json& config, const Sides& sides, const Graph& graph) {
  const Json& tiling = config["tilings"][0];
  const int64_t depth = graph[sides.before.anchor].type.shape.back().value();
  RowParts parts = sides.parts;
  parts.columns = form_of(tiling).part_columns(tiling);
  if (parts.columns == 0 || depth % parts.columns != 0) return std::nullopt;
  parts.count = depth / parts.columns;
  return parts.count <= kMostParts ? std::optional(parts) : std::nullopt;
}

/// The first few of a tactic's configs that serve for a product.
std::vector<Ranked> best_for(const Tactic& tactic, std::span<const Ranked> ranking,
                             const std::function<std::optional<Product>(const Json&)>& product_for,
                             Emitter& emitter, const Problem& problem) {
  std::vector<Ranked> best;
  for (const Ranked& each : ranking) {
    if (each.tactic != tactic.name || best.size() == kMostTilings) continue;
    const Json& tiling = each.config["tilings"][0];
    const std::optional<Product> product = product_for(each.config);
    const auto serves = form_of(tiling).serves;
    if (product && serves && serves(*product, tiling, emitter, problem)) best.push_back(each);
  }
  return best;
}

template <const Tactic& kAfter>
std::vector<Proposal> bridge(const Problem& problem, std::span<const Ranked> before,
                             std::span<const Ranked> after) {
  if (problem.region.anchors().size() != 1U + kAfter.span) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Sides> sides = find_sides(problem.region, scratch);
  if (!sides || sides->parts.rows.evaluate(problem.usual) <= kFewRows) return {};
  const auto measuring = [&](const Json& config) {
    Product product = sides->before;
    product.row_parts = parts_by(config, *sides, problem.region.graph);
    return product.row_parts ? std::optional(product) : std::nullopt;
  };
  const std::vector<Ranked> firsts = best_for(kProduct, before, measuring, scratch, problem);
  for (Value output : sides->before.outputs) scratch.result(output);
  std::optional<Product> folded = fold_norm(scratch, sides->after, sides->normalized, sides->parts);
  if (!folded) return {};

  std::vector<Proposal> proposals;
  for (const Ranked& first : firsts) {
    folded->norm.value().parts = parts_by(first.config, *sides, problem.region.graph);
    const auto normed = [&](const Json&) { return folded; };
    for (const Ranked& second : best_for(kAfter, after, normed, scratch, problem)) {
      proposals.push_back(
          {{{"before", first.config}, {"after", second.config}},
           first.microseconds + kAddedMicroseconds + kSlowdown * second.microseconds});
    }
  }
  return proposals;
}

constexpr std::string_view kName = "products_across_norm";

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Sides sides = find_sides(problem.region, emitter).value();
  Json before = config["before"], after = config["after"];
  RowParts parts = parts_by(before, sides, problem.region.graph).value();
  parts.place = emitter.scratch(parts.rows * (parts.count * parts.floats() * size_of(DType::f32)));
  const int triggers = config.value("trigger", 0);
  before["trigger"] = triggers / kTriggers, after["trigger"] = triggers % kTriggers;
  // The second then starts on what the first has left in the cache.
  if (before.contains("backwards")) before["backwards"] = true;

  sides.before.row_parts = parts;
  const Graph first_work = emitter.remainder(sides.before.outputs).graph;
  launch_products({sides.before}, before, emitter, problem);
  emitter.describe(first_work, kName);

  Values outputs = sides.after.outputs;
  outputs.insert(outputs.end(), sides.normalized.begin(), sides.normalized.end());
  const Graph second_work = emitter.remainder(outputs).graph;
  launch_products({fold_norm(emitter, sides.after, sides.normalized, parts).value()}, after,
                  emitter, problem);
  emitter.describe(second_work, kName);
}

/// Its trigger is one for each kernel, and a candidate has two large ones to compile.
template <const Tactic& kAfter>
constexpr Tactic across_to(int layers) noexcept {
  return {.name = kName,
          .propose = nullptr,
          .build = build,
          .span = 2 + layers,
          .triggers = kTriggers * kTriggers,
          .compile_cost = 4,
          .bridge = bridge<kAfter>};
}

}  // namespace

const Tactic kProductsAcrossNorm = across_to<kProduct>(1);
const Tactic kGateAcrossNorm = across_to<kGatedProduct>(2);

}  // namespace cupola::cuda
