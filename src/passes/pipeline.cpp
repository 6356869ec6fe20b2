#include <algorithm>
#include <array>

#include "base/check.h"
#include "base/dump.h"
#include "ir/analysis.h"
#include "passes/passes.h"

namespace cupola {
namespace {

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const PassContext&);
  bool is_optional = false;
};

#define CUPOLA_PASS(name) \
  Pass { #name, name }
#define CUPOLA_OPTIONAL_PASS(name) \
  Pass { #name, name, true }
constexpr std::array kPipeline{
    CUPOLA_PASS(simplify),
    CUPOLA_PASS(merge_equal_values),
    CUPOLA_PASS(recognize_routing),
    CUPOLA_OPTIONAL_PASS(recognize_attention),
    CUPOLA_PASS(drop_idle_masks),
    CUPOLA_PASS(sink_views),
    CUPOLA_PASS(simplify),
    CUPOLA_PASS(hoist_slices),
    CUPOLA_PASS(normalize_in_windows),
    CUPOLA_PASS(recognize_quantization),
    CUPOLA_PASS(carry_nans),
    CUPOLA_OPTIONAL_PASS(multiply_integers),
    CUPOLA_PASS(pool_integers),
    CUPOLA_PASS(keep_weights_narrow),
    CUPOLA_PASS(merge_equal_values),  // Siblings are found by their common operand.
    CUPOLA_OPTIONAL_PASS(fold_scales),
    CUPOLA_OPTIONAL_PASS(merge_parallel_convolutions),
    CUPOLA_PASS(merge_sibling_matmuls),
    CUPOLA_PASS(quantize_before_slicing),
    CUPOLA_PASS(quantize_before_concatenating),
    CUPOLA_PASS(split_gates),
    CUPOLA_PASS(merge_bags),
    CUPOLA_PASS(narrow_precision),  // After the folds, so that weights are rounded once.
    CUPOLA_PASS(simplify),
    CUPOLA_OPTIONAL_PASS(shorten_linear_maps),  // After narrowing, to keep a moved sum wide.
    CUPOLA_PASS(fuse_rotations),
    CUPOLA_PASS(simplify),
    CUPOLA_OPTIONAL_PASS(allow_summed_taps),  // After all that changes a filter.
    CUPOLA_PASS(merge_equal_values),
    CUPOLA_PASS(gather_siblings),
    CUPOLA_PASS(store_aligned),
    CUPOLA_OPTIONAL_PASS(fold_result_scales),  // Once the order of the layers is settled.
    CUPOLA_PASS(dequantize_in_readers),        // Last, as merging equal values would undo it.
};
#undef CUPOLA_PASS
#undef CUPOLA_OPTIONAL_PASS

}  // namespace

bool PassContext::is_live(const Graph& graph, Value value) const {
  const Node& source = graph[look_through_views(graph, value)];
  return source.op == Op::weight && live.contains(source.text("name"));
}

std::vector<std::string> optional_rewrites() {
  std::vector<std::string> names;
  for (const Pass& pass : kPipeline) {
    if (pass.is_optional) names.emplace_back(pass.name);
  }
  return names;
}

Graph optimize(Graph graph, const PassContext& context) {
  for (const std::string& name : context.without) {
    require(std::ranges::count(optional_rewrites(), name) > 0, "{:?} is no optional rewrite", name);
  }
  int number = 0;
  const auto show = [&](std::string_view name) {
    dump(fmt::format("{:02}-{}.ir", number++, name), [&] { return format_as(graph); });
  };
  show("lowered");
  for (const Pass& pass : kPipeline) {
    if (context.without.contains(std::string(pass.name))) continue;
    graph = pass.run(graph, context);
    show(pass.name);
  }
  verify(graph);
  return graph;
}

Graph run_pass(std::string_view name, const Graph& graph, const PassContext& context) {
  const auto* pass = std::ranges::find(kPipeline, name, &Pass::name);
  require(pass != kPipeline.end(), "there is no pass {:?}", name);
  Graph result = pass->run(graph, context);
  verify(result);
  return result;
}

}  // namespace cupola
